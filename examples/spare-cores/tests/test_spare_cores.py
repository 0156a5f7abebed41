from glaunch.testing import AffinityConformance, make_host

pytest_plugins = ["glaunch.testing"]
TWO = ("--affinity", "spare-cores", "--nproc-per-node", 2)


class TestConformance(AffinityConformance):
    name = "spare-cores"


def test_workers_get_the_other_cores_near_their_gpus(sandbox):
    workers = sandbox.plan(*TWO, host=make_host(cores=3, threads=1, gpus=(1, 0))).workers
    assert [worker.binding.cpus for worker in workers] == [(4, 5), (1, 2)]
    assert workers[0].env["SPARE_CPUS"] == "0,3"


def test_naming_one_thread_spares_its_whole_core(sandbox):
    workers = sandbox.plan(*TWO, "--set", "spare-cores.cpus=4", host=make_host(nodes=1, cores=3)).workers
    assert [worker.binding.cpus for worker in workers] == [(0, 3), (2, 5)]
