"""Each point of a Hydra sweep as a distributed run."""

import logging
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.core.singleton import Singleton
from hydra.core.utils import JobReturn, JobStatus, configure_log, filter_overrides, run_job, setup_globals
from hydra.plugins.launcher import Launcher
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig, OmegaConf, open_dict

import glaunch

log = logging.getLogger(__name__)
_BETWEEN_LOOKS = 0.5


class GlaunchLauncher(Launcher):
    def __init__(self, max_parallel: int | None, settings: Any, **common: Any) -> None:
        others: Any = OmegaConf.to_container(OmegaConf.create(settings), resolve=True)
        self._settings = {key: value for key, value in (common | others).items() if value is not None}
        # Without a queue or a scheduler, points that ran at once would share the same devices.
        has_queue = self._settings.keys() & {"gpus", "gpu_ids"} or self._settings.get("on", "ssh") not in (
            "local",
            "ssh",
        )
        self._max_parallel = max_parallel or (None if has_queue else 1)

    def setup(self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig) -> None:
        self._context, self._task, self._config = hydra_context, task_function, config
        self._settings.setdefault("group", f"{config.hydra.job.name}-{time.strftime('%m%d-%H%M%S')}")

    def launch(self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int) -> Sequence[JobReturn]:
        setup_globals()
        configure_log(self._config.hydra.hydra_logging, self._config.hydra.verbose)
        Path(self._config.hydra.sweep.dir).mkdir(parents=True, exist_ok=True)
        log.info("Launching %d runs in the group %s", len(job_overrides), self._settings["group"])
        runs: list[glaunch.RunHandle] = []
        try:
            for number, overrides in enumerate(job_overrides, initial_job_idx):
                while (
                    self._max_parallel
                    and sum(not run.status.has_ended for run in runs if not run.outcome) >= self._max_parallel
                ):
                    time.sleep(_BETWEEN_LOOKS)
                runs.append(self._submit(number, overrides))
            return [_returned(run, overrides) for run, overrides in zip(runs, job_overrides, strict=True)]
        except BaseException:
            for run in reversed(runs):
                run.stop()
            raise

    def _submit(self, number: int, overrides: Sequence[str]) -> "glaunch.RunHandle":
        config = self._context.config_loader.load_sweep_config(self._config, list(overrides))
        with open_dict(config):
            config.hydra.job.id = config.hydra.job.num = number
        context, task, state = self._context, self._task, Singleton.get_state()

        # A nested function travels by value, so the nodes need Hydra but not this plugin.
        def point() -> JobReturn:
            Singleton.set_state(state)
            setup_globals()
            HydraConfig.instance().set_config(config)
            done = run_job(task, config, "hydra.sweep.dir", "hydra.sweep.subdir", context)
            _ = done.return_value  # It raises what the task did, which ends the other ranks.
            return done

        run = glaunch.submit(point, **{"name": f"{self._settings['group']}/{number}", **self._settings})
        log.info("\t#%d : %s (run %s)", number, " ".join(filter_overrides(overrides)), run.id)
        return run


def _returned(run: "glaunch.RunHandle", overrides: Sequence[str]) -> JobReturn:
    """Rank 0's value is the point's."""
    try:
        done: JobReturn = run.results[0]
    except glaunch.GlaunchError as error:
        done = JobReturn(overrides=list(overrides), status=JobStatus.FAILED)
        done.return_value = error
    return done
