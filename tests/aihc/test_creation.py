"""However the answer is lost, there is exactly one job."""

import pytest

import glaunch
from aihc.stand_in import Fault
from glaunch_plugins.aihc import AihcError

BODY = {"name": "train", "command": "true", "jobSpec": {"image": "idle:1", "replicas": 1}}
LOST = {"dropped": (None, b""), "500": (500, b"{}"), "gateway": (504, b"<html>"), "empty": (200, b"")}


@pytest.mark.parametrize("how", LOST)
def test_a_job_whose_answer_was_lost_is_found_and_not_sent_again(cloud, client, how):
    cloud.api.add("train-2")
    cloud.api.searches_before_listing = 2
    cloud.fail("CreateJob", Fault(*LOST[how], acts=True))
    assert client.create_job(BODY) == cloud.jobs[1].id
    assert len(cloud.sent("CreateJob")) == 1


def test_a_request_that_did_nothing_is_sent_again_after_a_search(cloud, client):
    cloud.fail("CreateJob", Fault(429), Fault(500))
    assert [client.create_job(BODY)] == [job.id for job in cloud.jobs]
    actions = "".join(request.action[0] for request in cloud.received)
    assert actions == "DCC" + "D" * 6 + "CD"


def test_it_is_never_sent_again_blindly(cloud, client):
    cloud.fail("CreateJob", Fault(None, acts=True))
    cloud.before["CreateJob"].append(lambda request: cloud.fail("DescribeJobs", *[Fault(503)] * 100))
    with pytest.raises(
        AihcError, match=r"may or may not have been created.*aihc list --name train"
    ) as raised:
        client.create_job(BODY)
    assert (raised.value.may_have_acted, len(cloud.jobs)) == (True, 1)


@pytest.mark.parametrize("has_unique_names", [False, True])
def test_a_job_that_is_listed_too_late_does_not_run_twice(cloud, client, has_unique_names):
    cloud.api.has_unique_names, cloud.api.searches_before_listing = has_unique_names, 6
    cloud.fail("CreateJob", Fault(500, acts=True))
    job_id = client.create_job(BODY)
    assert len(cloud.sent("CreateJob")) == 2
    assert [job.id for job in cloud.jobs if job.status == "Created"] == [job_id]


@pytest.mark.parametrize(("status", "attempts"), [(400, 1), (500, 3)])
def test_a_failure_is_reported_with_no_job_left(cloud, client, status, attempts):
    cloud.fail("CreateJob", *[Fault(status)] * 10)
    with pytest.raises(AihcError, match="injected") as raised:
        client.create_job(BODY)
    assert (len(cloud.sent("CreateJob")), cloud.jobs, raised.value.may_have_acted) == (attempts, [], False)


def test_someone_elses_job_is_never_taken_for_ours(cloud, client):
    theirs = cloud.api.add("train")
    with pytest.raises(glaunch.UsageError, match=theirs.id):
        client.create_job(BODY)
    assert cloud.sent("CreateJob") == []
