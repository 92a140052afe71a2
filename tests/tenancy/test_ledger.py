"""The ledger keeps each row once, and `radixkv usage` reports it."""

import csv
import io
import json
import os
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
from click.testing import CliRunner

from radixkv.cli import main
from radixkv.config.tenants import Prices
from radixkv.tenancy.ledger import FILE_NAME, Ledger, Row, read
from radixkv.tenancy.usage import Usage
from tests.waiting import eventually

DAY_S = 86_400
PRICES = Prices(input="0.30", cached_input="0.03", cache_write="0.375", output="1.10", storage="1")


def fill(folder, prices, **rows):
    ledger = Ledger(folder / FILE_NAME, prices)
    for row_id, row in rows.items():
        ledger.write(row_id, row).result(60)
    ledger.close(60)


def usage(*arguments, status=0):
    result = CliRunner().invoke(main, ["usage", *map(str, arguments)])
    assert result.exit_code == status, result.output
    return result.output


@pytest.fixture
def state(tmp_path):
    fill(
        tmp_path,
        PRICES,
        a=Row(10, "acme", "answered", Usage(1000, 9000, output_tokens=100)),
        b=Row(DAY_S - 1, "acme", "aborted", Usage(10)),
        c=Row(DAY_S, "acme", "storage", Usage(stored_token_seconds=3600 * 500)),
        d=Row(DAY_S, "=1+1;@[red]x", "reused", Usage(read_tokens=100)),
    )
    return tmp_path


def test_a_row_that_was_acknowledged_outlives_kill_9(tmp_path):
    script = f"""
import itertools, pathlib
from radixkv.tenancy.ledger import *
ledger = Ledger(pathlib.Path({str(tmp_path / FILE_NAME)!r}), Prices())
for number in itertools.count():
    ledger.write(str(number), Row(0, "acme", "aborted", Usage(1)))
    ledger.write(str(number), Row(0, "acme", "answered", Usage(2))).result()
    print(number, flush=True)
"""
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as writer:
        acknowledged = [writer.stdout.readline() for _ in range(1500)]  # past the first checkpoint
        writer.kill()
        acknowledged += writer.stdout.readlines()
    (answered,) = (group for group in read(tmp_path / FILE_NAME) if group.kind == "answered")
    assert answered.rows - len(acknowledged) in (0, 1)
    assert answered.usage == Usage(2 * answered.rows)
    assert {file.stat().st_mode & 0o077 for file in tmp_path.iterdir()} == {0}


def test_days_tenants_and_totals(state):
    report = json.loads(usage(state, "--json"))
    shown = [(d["day"], d["tenant"], d["requests"], d["charge"], d["savings"]) for d in report["days"]]
    assert shown == [
        ("1970-01-01", "acme", 2, "0.000683", "0.00243"),
        ("1970-01-02", "=1+1;@[red]x", 1, "0.000003", "0.000027"),
        ("1970-01-02", "acme", 0, "0.0005", "-0.0005"),
    ]
    total = report["total"]
    assert (total["charge"], total["aborted"], total["semantic_hits"], total["token_hours"]) == (
        "0.001186",
        1,
        1,
        "500",
    )
    assert (
        json.loads(usage(state, "--json", "--since", "1970-01-02", "--tenant", "acme"))["days"]
        == report["days"][2:]
    )
    assert json.loads(usage(state, "--json", "--until", "1970-01-01"))["days"] == report["days"][:1]


def test_new_prices_leave_old_rows_as_they_were(state):
    fill(state, Prices(input="100"), e=Row(20, "acme", "answered", Usage(10)))
    assert json.loads(usage(state, "--json"))["days"][0]["charge"] == "0.001683"


def test_replicas_add_up_and_one_ledger_named_twice_counts_once(state):
    fill(state / "other", PRICES, a=Row(10, "acme", "answered", Usage(1)))
    (state / "server.yaml").write_text("model: a/b\nstate: .")
    sources = state, state / FILE_NAME, state / "server.yaml", state / "other"
    assert json.loads(usage(*sources, "--json"))["total"]["requests"] == 4


def test_a_name_stays_text_in_a_spreadsheet_and_a_terminal(state):
    lines = list(csv.DictReader(io.StringIO(usage(state, "--csv"))))
    assert [line["tenant"] for line in lines] == ["acme", "'=1+1;@[red]x", "acme"]
    assert lines[2]["savings"] == "-0.0005"
    assert "=1+1;@[red]x" in usage(state)


def test_the_first_format_still_opens(tmp_path):
    with closing(sqlite3.connect(tmp_path / FILE_NAME)) as old:
        old.executescript(Path(__file__).with_name("ledger-v1.sql").read_text())
    assert json.loads(usage(tmp_path, "--json", "--by", "key"))["total"]["charge"] == "0.002"
    fill(tmp_path, PRICES, new=Row(0, "acme", "answered", Usage(1000), key_id="0a1b2c3d"))
    with closing(sqlite3.connect(tmp_path / FILE_NAME)) as old, old:  # as after a rollback
        assert old.execute("PRAGMA user_version").fetchone() == (1,)
        old.execute("REPLACE INTO usage VALUES ('later', 0, 'acme', 'answered', 1, 500, 0, 0, 0, 0, 0)")
    lines = json.loads(usage(tmp_path, "--json", "--by", "key"))["keys"]
    assert [(line["key"], line["charge"]) for line in lines] == [("", "0.003"), ("0a1b2c3d", "0.0003")]


def test_a_month_by_tenant_has_its_first_and_last_moments(tmp_path):
    start_s, end_s = 31 * DAY_S, 59 * DAY_S
    times = [start_s - 0.0001, start_s, end_s - 0.0001, end_s]
    fill(tmp_path, PRICES, **{f"r{n}": Row(t, "acme", "answered", Usage(10**n)) for n, t in enumerate(times)})
    (line,) = json.loads(usage(tmp_path, "--json", "--month", "1970-02", "--by", "Tenant"))["tenants"]
    assert (line["tenant"], line["uncached_tokens"]) == ("acme", 110)
    days = json.loads(usage(tmp_path, "--json", "--month", "1970-2"))["days"]
    assert [line["day"] for line in days] == ["1970-02-01", "1970-02-28"]
    assert "YYYY-MM" in usage(tmp_path, "--month", "1970-13", status=2)
    assert "not both" in usage(tmp_path, "--month", "1970-02", "--since", "1970-02-02", status=2)


@pytest.mark.parametrize("folder", ["${RADIXKV_REPLICA}", "${RADIXKV_PORT:-30001}"])
def test_a_stage_is_billed_whole_or_not_at_all(tmp_path, folder):
    (stage := tmp_path / "stage.yaml").write_text(f"model: a/b\nstate: state-{folder}")
    states = [tmp_path / f"state-{number + 30001 * ('PORT' in folder)}" for number in range(3)]
    for state in states:
        fill(state, PRICES, a=Row(0, "acme", "answered", Usage(1)))
    assert json.loads(usage(stage, "--json"))["total"]["requests"] == 3
    assert "replica-3 has no ledger" in usage(stage, "--replicas", 4, status=2)
    for state in states[1:]:
        shutil.rmtree(state)
        assert "replica-1 has no ledger" in usage(stage, status=2)


@pytest.fixture
def open_ledger(tmp_path):
    """A ledger of 3,000 rows that is being written."""
    ledger = Ledger(tmp_path / "state" / FILE_NAME, PRICES)
    for number in range(3000):
        committed = ledger.write(f"{number:032}", Row(0, "acme", "answered", Usage(1)))
    committed.result(60)
    yield ledger
    ledger.close(60)


def write_one_more(ledger):
    ledger.write("last", Row(0, "globex", "answered", Usage(1))).result(60)
    return {group.tenant: group.rows for group in read(ledger.path)}


def in_another_process(ledger, statements):
    script = "import sqlite3, sys; sqlite3.connect(sys.argv[1]).executescript(sys.argv[2])"
    subprocess.run([sys.executable, "-c", script, ledger.path, statements], check=True)


@pytest.mark.parametrize("pattern", ["state", "state/ledger.sqlite", "state/*-wal"])
def test_a_deleted_ledger_is_noticed_and_written_again_whole(open_ledger, tmp_path, caplog, pattern):
    (path,) = tmp_path.glob(pattern)
    os.rename(path, tmp_path / "gone")  # in one step, so that the ledger's own check cannot come between
    eventually(lambda: open_ledger.database.faults)
    assert write_one_more(open_ledger) == {"acme": 3000, "globex": 1}
    assert "it has been written again, whole" in caplog.text
    assert "warning" not in usage(open_ledger.path)


@pytest.mark.parametrize(("suffix", "size"), [("", 0), ("", 8192), ("-wal", 0), ("-wal", 8192)])
def test_a_truncated_ledger_is_noticed_and_the_bill_is_whole_or_says_so(open_ledger, caplog, suffix, size):
    if not suffix:
        in_another_process(open_ledger, "PRAGMA wal_checkpoint(TRUNCATE)")
        open_ledger.write("none", None).result(60)
    os.truncate(f"{open_ledger.path}{suffix}", size)
    rows = write_one_more(open_ledger)
    assert (rows["globex"], open_ledger.database.faults) == (1, 1)
    assert "was damaged" in caplog.text
    assert ("earlier rows may be missing" in usage(open_ledger.path)) == (rows.get("acme") != 3000)


def test_a_backup_tools_checkpoint_is_no_damage(open_ledger):
    in_another_process(open_ledger, "VACUUM; PRAGMA wal_checkpoint(TRUNCATE)")
    assert write_one_more(open_ledger) == {"acme": 3000, "globex": 1}
    assert open_ledger.database.faults == 0


def test_an_empty_file_at_start_up_is_not_replaced_in_silence(tmp_path, caplog):
    (tmp_path / FILE_NAME).touch()
    assert "the file is empty" in usage(tmp_path, status=2)
    fill(tmp_path, PRICES)
    assert "was empty" in caplog.text
    assert "earlier rows may be missing" in usage(tmp_path)
    assert "warning" not in usage(tmp_path, "--since", "9000-01-01")


def test_what_is_not_a_ledger_is_named(state):
    (state / "empty").mkdir()
    (state / "text.sqlite").write_text("not a database, " * 100)
    assert "there is no ledger at" in usage(state / "empty", status=2)
    assert "file is not a database" in usage(state / "text.sqlite", status=2)
    assert "after --until" in usage(state, "--since", "2001-01-02", "--until", "2001-01-01", status=2)
    with closing(sqlite3.connect(state / FILE_NAME)) as later:
        later.execute("PRAGMA user_version = 2")
    assert "a later release" in usage(state, status=2)
    with pytest.raises(sqlite3.Error, match="a later release"):
        Ledger(state / FILE_NAME, PRICES)
