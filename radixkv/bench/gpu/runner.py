"""Runs cases in stages, each in a process of its own, and keeps one result file up to date.

A case can fail, hang or take its servers down without costing the others more than its stage's time.
"""

import shutil
import subprocess
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec
import psutil

from radixkv.config.json_types import JsonObject
from radixkv.harness.server import end_with_parent

FINDINGS_FILE = "findings.jsonl"
_POLL_S = 0.1
# For a stopped case's servers to end. It is set aside from the stage's time.
_CLEAR_S = 3.0
_TAIL_LINES = 60

Status = Literal["waiting", "running", "passed", "failed", "out of time", "skipped"]


class Finding(msgspec.Struct):
    """One step of a case. The case appends it to FINDINGS_FILE, so that it counts if the case is cut off."""

    name: str
    problems: list[str]
    figures: JsonObject


class CaseResult(msgspec.Struct):
    name: str
    status: Status = "waiting"
    cause: str | None = None
    seconds: float = 0.0
    findings: list[Finding] = []


class GpuReport(msgspec.Struct):
    rehearsal: bool
    host: JsonObject
    budget_s: float
    cases: list[CaseResult]
    elapsed_s: float = 0.0
    version: int = 1

    @property
    def ok(self) -> bool:
        return all(case.status in ("passed", "skipped") for case in self.cases)


class CaseGroup(NamedTuple):
    """Cases that may run at once. `weight` is their share of the time that is left when they start."""

    weight: float
    names: Sequence[str]


def _tail(path: Path, lines: int) -> str:
    text = path.read_text(encoding="utf-8", errors="replace")
    return "\n".join(line[:400] for line in text.splitlines()[-lines:])


class _CaseProcess:
    def __init__(self, result: CaseResult, command: Sequence[str], folder: Path) -> None:
        self.result, self._folder, self._started_s = result, folder, time.monotonic()
        folder.mkdir()
        (folder / FINDINGS_FILE).touch()
        with (folder / "case.log").open("wb") as log:
            self._process = subprocess.Popen(
                command,
                cwd=folder,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
                preexec_fn=end_with_parent,
            )
        result.status = "running"

    def poll(self) -> bool:
        """Takes in new findings and, once the process has ended, the verdict. True if there was news."""
        result, code = self.result, self._process.poll()
        lines = (self._folder / FINDINGS_FILE).read_bytes().split(b"\n")[len(result.findings) : -1]
        result.findings += [msgspec.json.decode(line, type=Finding) for line in lines]
        result.seconds = round(time.monotonic() - self._started_s, 1)
        if code is not None:
            causes = [f"{each.name}: {problem}" for each in result.findings for problem in each.problems]
            if code or not result.findings:
                causes.append(
                    f"it ended with status {code}:\n{_tail(self._folder / 'case.log', _TAIL_LINES)}"
                )
            result.status, result.cause = ("failed", "\n".join(causes)) if causes else ("passed", None)
        return bool(lines) or code is not None

    def stop(self) -> list[psutil.Process]:
        """Kills the case, which its servers do not outlive. Returns those that are still ending."""
        family = []
        with suppress(psutil.NoSuchProcess):
            family = psutil.Process(self._process.pid).children(recursive=True)
        self._process.kill()
        self._process.wait()
        result = self.result
        self.poll()
        if result.status != "passed" and not any(finding.problems for finding in result.findings):
            logs = sorted(self._folder.rglob("*.log"), key=lambda log: log.stat().st_mtime)
            result.status = "out of time"
            result.cause = f"stopped after {result.seconds:.0f} s. Its last log ends:\n{_tail(logs[-1], 15)}"
        return family


class CaseRunner(NamedTuple):
    report: GpuReport
    command_of: Callable[[str], Sequence[str]]
    scratch: Path
    output: Path
    jobs: int
    started_s: float  # on the monotonic clock; the budget counts from here
    on_end: Callable[[CaseResult], None]

    def run(self, stages: Sequence[CaseGroup]) -> None:
        waiting = {case.name: case for case in self.report.cases if case.status == "waiting"}
        stages = [stage for stage in stages if waiting.keys() & stage.names]
        self._save()
        for index, stage in enumerate(stages):
            left_s = self.started_s + self.report.budget_s - time.monotonic()
            share = stage.weight / sum(later.weight for later in stages[index:])
            cases = [waiting[name] for name in stage.names if name in waiting]
            self._run_stage(cases, time.monotonic() + left_s * share - _CLEAR_S)
            for name in stage.names:  # the next stage may need the room
                shutil.rmtree(self.scratch / name, ignore_errors=True)

    def _run_stage(self, waiting: list[CaseResult], deadline_s: float) -> None:
        running: list[_CaseProcess] = []
        try:
            while (waiting or running) and time.monotonic() < deadline_s:
                while waiting and len(running) < self.jobs:
                    case = waiting.pop(0)
                    running.append(_CaseProcess(case, self.command_of(case.name), self.scratch / case.name))
                time.sleep(_POLL_S)
                for process in [each for each in running if each.poll()]:
                    if process.result.status != "running":
                        running.remove(process)
                        self.on_end(process.result)
                    self._save()
        finally:
            ending = [member for process in running for member in process.stop()]
            for case in waiting:
                case.status, case.cause = "out of time", "its stage ended before its turn came"
            self._save()
            for case in [*(process.result for process in running), *waiting]:
                self.on_end(case)
            psutil.wait_procs(ending, _CLEAR_S)

    def _save(self) -> None:
        """Replaces the file whole, so that a reader never sees half of one."""
        self.report.elapsed_s = round(time.monotonic() - self.started_s, 1)
        draft = self.output.with_name(f"{self.output.name}.new")
        draft.write_bytes(msgspec.json.format(msgspec.json.encode(self.report)) + b"\n")
        draft.replace(self.output)
