"""Every name, argument, config key and metric key that a release's docs show is still there."""

import inspect
import json
import pkgutil
import shutil
from pathlib import Path

import pytest
import yaml

import relode

CONF = Path(__file__).parents[2] / "conf"
RELEASES = {
    path.parent: json.loads(path.read_text()) for path in Path(__file__).parent.glob("*/interface.json")
}


def released(part):
    return [
        pytest.param(folder, key, value, id=f"{folder.name}-{key}")
        for folder, interface in RELEASES.items()
        for key, value in interface[part].items()
    ]


@pytest.mark.parametrize(("folder", "name", "parameters"), released("signatures"))
def test_a_released_call_means_the_same(folder, name, parameters):
    member = pkgutil.resolve_name(name)
    if name.startswith("relode:") and "." not in name:
        assert name.removeprefix("relode:") in relode.__all__
    now = list(inspect.signature(member).parameters.values()) if parameters else []
    for position, (argument, kind, is_optional) in enumerate(parameters):
        (found,) = (x for x in now if x.name == argument)
        assert found.kind.name == kind
        assert kind != "POSITIONAL_OR_KEYWORD" or now[position] is found
        assert found.default is not found.empty or not is_optional
    added = [x for x in now if x.name not in [argument for argument, *_ in parameters]]
    assert all(x.default is not x.empty or x.kind.name.startswith("VAR") for x in added)


def test_every_released_option_keeps_its_keys():
    for interface in RELEASES.values():
        for option, keys in interface["config"].items():
            content = yaml.safe_load((CONF / f"{option}.yaml").read_text())
            for key in keys:
                group, _, name = key.rpartition(".")
                assert name in content.get(group, content), (option, key)


# A command that several releases stored runs once, for the keys of all.
COMMANDS = {line: folder for folder, interface in RELEASES.items() for line in interface["metrics"]}


@pytest.mark.parametrize(("line", "folder"), COMMANDS.items(), ids=COMMANDS)
def test_a_released_command_gives_its_metrics(line, folder, run, tmp_path, undrawn):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    metrics = run(*line.split()).metrics
    keys = [key for interface in RELEASES.values() for key in interface["metrics"].get(line, ())]
    # Whether a model gets a warning or a verdict depends on how its training went.
    assert not [key for key in keys if key not in metrics and not key.endswith(("warning", "verdict"))]
