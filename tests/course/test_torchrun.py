"""Lesson 09's cluster exercise says how torchrun numbers processes. This asks torchrun."""

import json
import socket
import subprocess
import sys

import pytest

import dp_lessons
from tests.answering import answer_from

REPORT = """\
import json, os
if os.environ["LOCAL_RANK"] == "2":
    print(json.dumps({key: int(os.environ[key]) for key in ("RANK", "LOCAL_RANK", "WORLD_SIZE")}))
"""


@pytest.mark.slow
def test_the_third_process_of_the_second_node_is_who_the_lesson_says(tmp_path):
    (tmp_path / "report.py").write_text(REPORT)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", "--nnodes=3", "--nproc-per-node=4"]
    command += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    nodes = [
        subprocess.Popen(
            [*command, f"--node-rank={n}", "report.py"], cwd=tmp_path, stdout=subprocess.PIPE
        )
        for n in range(3)
    ]
    try:
        seen = [json.loads(node.communicate(timeout=180)[0]) for node in nodes]
    finally:
        for node in nodes:
            node.kill()
    item = dp_lessons.exercise("moving-to-ddp/torchrun")
    assert seen[1].items() <= answer_from(item, item.reference()).items()
