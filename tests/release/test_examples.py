"""Every public function documents its arguments and its result, and has an example that runs."""

import doctest
import inspect
import multiprocessing
import os
import re

import pytest

import panoptes
from panoptes.trajectories import sample


def public_functions():
    """Return the public functions, and the method that a plugin provides, by name."""
    members = {name: getattr(panoptes, name) for name in panoptes.__all__}
    members |= {name: getattr(sample, name) for name in sample.__all__}
    members["ModelClient.complete"] = panoptes.ModelClient.complete
    return {name: member for name, member in members.items() if inspect.isfunction(member)}


FUNCTIONS = public_functions()

# An example that reads one of these variables is given a real server there.
SERVERS = {"PANOPTES_BROKER": pytest.mark.fleet, "PANOPTES_MONGO_URL": pytest.mark.store}


def section(function, heading):
    """Return the indented lines under a heading of the function's docstring."""
    found = re.search(rf"^{heading}:\n((?:    .*\n|\n)*)", f"{inspect.getdoc(function)}\n", re.M)
    return found[1] if found else ""


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_docstring_has_a_sentence_every_argument_the_result_and_an_example(name):
    function = FUNCTIONS[name]
    signature = inspect.signature(function)
    assert re.fullmatch(r"[A-Z].*\.", inspect.getdoc(function).splitlines()[0])
    documented = re.findall(r"^    \**(\w+): \S", section(function, "Args"), re.M)
    assert sorted(documented) == sorted(signature.parameters.keys() - {"self"})
    if not re.fullmatch(r"None|.*NoReturn", str(signature.return_annotation)):
        assert section(function, "(?:Returns|Yields)")
    example = section(function, "Examples")
    assert ">>> " in example
    assert name.rpartition(".")[2] in example
    assert "SKIP" not in example


def with_tiers(name):
    example = section(FUNCTIONS[name], "Examples")
    return pytest.param(name, marks=[mark for key, mark in SERVERS.items() if key in example])


@pytest.mark.slow
@pytest.mark.usefixtures("in_empty_folder")
@pytest.mark.parametrize("name", [with_tiers(name) for name in FUNCTIONS])
def test_the_example_runs_in_an_empty_folder(name, request):
    example = section(FUNCTIONS[name], "Examples")
    if "PANOPTES_BROKER" in example:
        os.environ["PANOPTES_BROKER"] = request.getfixturevalue("fleet").url
    if "PANOPTES_MONGO_URL" in example:
        os.environ["PANOPTES_MONGO_URL"] = request.getfixturevalue("mongo")
    test = doctest.DocTestParser().get_doctest(example, {}, name, None, 0)
    runner, report = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS), []
    try:
        failed, attempted = runner.run(test, out=report.append)
    finally:
        left_running = multiprocessing.active_children()
        for process in left_running:
            process.kill()
    assert attempted
    assert not failed, "".join(report)
    assert not left_running
