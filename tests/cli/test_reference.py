"""The reference and the help keep up with the commands."""

import re
from pathlib import Path

import click
import pytest

from gangrun.cli.main import gang
from gangrun.client.job_options import KEYS, read_job_file

REFERENCE = (Path(__file__).parents[2] / "docs" / "reference.md").read_text()
SECTIONS = {part.partition("\n")[0]: part for part in re.split(r"(?m)^(?:## |### (?=gang ))", REFERENCE)}
SHARED = {"--server", "--token", "--json"}


def commands(group=gang, prefix="gang"):
    context = click.Context(group)
    for name in group.list_commands(context):
        command = group.get_command(context, name)
        yield f"{prefix} {name}", command
        if isinstance(command, click.Group):
            yield from commands(command, f"{prefix} {name}")


def flags(command):
    options = [param for param in command.params if isinstance(param, click.Option) and not param.hidden]
    return {flag for option in options for flag in option.opts + option.secondary_opts}


def mentioned(text):
    return set(re.findall(r"`(--?[A-Za-z][\w-]*)", text))


COMMANDS = dict(commands())


@pytest.mark.parametrize("name", COMMANDS)
def test_the_reference_has_every_command_and_option(name):
    documented = mentioned(SECTIONS["gang run" if name == "gang rerun" else name])
    assert flags(COMMANDS[name]) - SHARED - documented == set()


def test_the_reference_has_no_command_that_is_gone():
    assert {title for title in SECTIONS if title.startswith("gang ")} == set(COMMANDS)


@pytest.mark.parametrize("name", COMMANDS)
def test_help_shows_an_example(name):
    assert re.search(rf"Examples?:\n.*{name}", COMMANDS[name].help, re.DOTALL)


def test_a_job_file_takes_every_option_of_gang_run():
    long_flags = {flag[2:] for flag in flags(COMMANDS["gang run"]) - SHARED if flag.startswith("--")}
    assert long_flags - {"file", "dry-run", "no-preemptible", "no-warm"} == set(KEYS) - {"command"}


@pytest.mark.parametrize("kind", ["toml", "yaml"])
def test_the_references_job_files_are_sound(kind, tmp_path):
    file = tmp_path / f"job.{kind}"
    file.write_text(re.search(rf"```{kind}\n(.*?)```", SECTIONS["gang run"], re.DOTALL)[1])
    spec = read_job_file(file, {"WANDB_API_KEY": "key"}).spec()
    assert (spec.command, spec.max_nodes) == (["train.py", "--lr", "3e-4"], 8)
