"""Starts servers at equal sizes and compares them: HiCache's trials, then all contenders, then the turns."""

import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path

import click

from radixkv.bench.serve import contenders, stand_in, tuning, turns
from radixkv.bench.serve.agenda import Agenda, Measured
from radixkv.bench.serve.contenders import HICACHE, OURS, LocalContender
from radixkv.bench.serve.experiments import Run
from radixkv.config.flags import canonical, without_secrets
from radixkv.config.json_types import JsonObject
from radixkv.engine.cuda import has_gpu

_MOST_CPU_SHARE = 0.05  # of a modelled run


@dataclass(frozen=True)
class Comparison:
    agenda: Agenda
    base: JsonObject  # the model, and the flags of every server
    folder: Path
    disk_mib: int
    at_once: bool  # whether the servers may load together

    def run(
        self,
        names: Sequence[str],
        hicache: Sequence[JsonObject],
        ours: Sequence[JsonObject],
        setup: JsonObject,
    ) -> JsonObject:
        """`hicache` and `ours` are each server's variants. With none for HiCache, a search finds its best."""
        agenda, scale, search = self.agenda, self.agenda.scale, None
        if HICACHE in names and not hicache and (agenda.throughput or agenda.arrivals):
            search = self._search()
            hicache = [search["chosen"]]
        settings = contenders.settings_of(names, scale, self.disk_mib, hicache, ours)
        runs = Measured()
        if agenda.throughput or agenda.arrivals or agenda.questions:
            with self._started(settings) as started:
                runs = agenda.measure(started)
        if agenda.turns:
            own = contenders.settings_of([OURS], scale, self.disk_mib, [], ours)[OURS]
            with self._started(turns.settings_of(own, scale)) as started:
                runs.turns = agenda.measure_turns(started)
        runs.hicache_search = search
        # A remote tier's URL may hold a password.
        changes = [without_secrets({k: v for k, v in each.items() if k != "remote"}) for each in ours or [{}]]
        setup = setup | {
            "sglang": version("sglang"),
            "disk_mib": self.disk_mib,
            "radixkv_changes": changes[0],
            "radixkv_variants": changes,
            "servers": {name: without_secrets(own["sglang"]) for name, own in settings.items()},
        }
        return agenda.result(runs, setup, list(self._notes(settings, runs)))

    @contextmanager
    def _started(self, settings: Mapping[str, JsonObject]) -> Iterator[list[LocalContender]]:
        scale, folder = self.agenda.scale, self.folder / "servers"
        env = stand_in.environment(scale) if scale.modelled else {}
        shutil.rmtree(folder, ignore_errors=True)  # the stores of the servers before
        click.echo(f"Starting {', '.join(settings)}...", err=True)
        with contenders.start(settings, self.base, folder, at_once=self.at_once, env=env) as started:
            yield started

    def _search(self) -> JsonObject:
        """HiCache is tuned on the very requests of the first repeat, which can only favour it."""
        agenda, scale = self.agenda, self.agenda.scale
        workloads = agenda.throughput or agenda.arrivals
        trial = replace(agenda, repeats=1, throughput=workloads, arrivals={}, questions=0)

        def measure(flags: JsonObject) -> list[Run]:
            click.echo(f"Trying {tuning.as_option(flags)}", err=True)
            settings = contenders.settings_of([HICACHE], scale, self.disk_mib, [flags], [])
            with self._started(settings) as started:
                return trial.measure(started).throughput

        fixed = {canonical(name) for name in self.base["sglang"]}
        choices = tuning.factors(scale, disk=self.disk_mib > 0, any_store=not scale.modelled, fixed=fixed)
        return tuning.search(choices, measure)

    def _notes(self, settings: Mapping[str, JsonObject], runs: Measured) -> Iterator[str]:
        scale = self.agenda.scale
        if scale.modelled:
            yield stand_in.note(scale)
            loads = [*runs.throughput, *runs.arrivals, *runs.turns]
            if slow := sum(run["modelled"]["cpu"] > _MOST_CPU_SHARE for run in loads):
                yield f"In {slow} of {len(loads)} runs this CPU fell behind the model, so they are too slow."
        in_groups = f", in each of its {scale.groups} data-parallel groups" if scale.groups > 1 else ""
        yield (
            f"Sizes: {scale.gpu_tokens:,} tokens in the GPU pool, {scale.host_tokens:,} in host memory "
            f"and {self.disk_mib:,} MiB on disk, for each server that has the tier{in_groups}."
        )
        if runs.hicache_search:
            yield f"To skip the search next time, give {tuning.as_option(runs.hicache_search['chosen'])}"
        for name, own in settings.items():
            backend = own["sglang"].get("hicache-storage-backend")
            if backend and backend not in contenders.CAPPED_BACKENDS:
                yield f"The store of {name} is not capped: {backend} takes no size."
            if own["kv-cache"].get("compression") == "int8":
                yield f"{name} packs its lower tiers as int8, in the same bytes as the others have."
                if not has_gpu() and self.base["sglang"].get("dtype", "float32") == "float32":
                    yield "A CPU's KV is float32, so int8 gains twice the room that it would on a GPU."
