import json
import subprocess
import sys

PROGRAM = """
import logging, sys
from shared.telemetry import logs

logs.configure("info", sys.argv[1])
ours = logging.getLogger("decoder_service.api")
ours.debug("below the level")
logging.getLogger("httpx").info("another library's chatter")
ours.info("Got %s", "a\\nforged line \\x1b[2J", extra={"request_id": "r1"})
"""


def logged(log_format, program=PROGRAM):
    command = [sys.executable, "-c", program, log_format]
    return subprocess.run(command, capture_output=True, text=True, check=True).stderr.splitlines()


def test_a_text_record_is_one_line_with_its_fields_and_no_control_character():
    [line] = logged("text")
    assert line.endswith(r"INFO    decoder: Got a\nforged line \x1b[2J request_id=r1")


def test_a_json_record_keeps_the_text_as_it_was():
    [record] = map(json.loads, logged("json"))
    assert record["message"] == "Got a\nforged line \x1b[2J"
    assert (record["level"], record["request_id"]) == ("info", "r1")


def test_a_calls_lines_carry_its_ids_and_counts_and_later_ones_do_not():
    program = f"""{PROGRAM}
with logs.tagged({{"trace_id": "t1"}}):
    logs.tally(tokens=2)
    logs.tally(tokens=3)
    ours.info("inside")
logs.tally(tokens=1)
ours.info("after")
"""
    _, inside, after = logged("text", program)
    assert inside.endswith("inside trace_id=t1 tokens=5")
    assert after.endswith("after")
