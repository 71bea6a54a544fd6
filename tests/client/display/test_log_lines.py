import pytest

from gangrun.client.display.log_lines import print_lines
from gangrun.model.api import LogLine


@pytest.mark.parametrize(
    ("node", "text", "prefix"),
    [
        ("n1", "The disk is full on n1.", ""),
        ("n1", "No answer from n10.", "n1: "),
        ("b", "Using /usr/bin/python.", "b: "),
        ("train", "Using /opt/train/bin/python.", "train: "),
    ],
)
def test_a_nodes_note_names_the_node_once(node, text, prefix, capsys):
    print_lines([LogLine(time=0, attempt=1, node=node, rank=None, stream="gang", text=text)])
    assert capsys.readouterr().err == f"[gang] {prefix}{text}\n"
