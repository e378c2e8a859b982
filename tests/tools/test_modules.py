"""Module identity, reloading, and the protection of the files that Python tools can import."""

import importlib
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import engine
from engine.execution.loader import MachineLoader
from support.machines import write_test_file
from support.polling import wait_until
from support.run_cases import ExpectedError, assert_run_result


def write_files(files):
    for name, text in files.items():
        write_test_file(text, name)


def run_script(source):
    write_test_file(source, "app.py")
    subprocess.run([sys.executable, "app.py"], check=True, timeout=60)


@pytest.mark.parametrize(
    "source",
    [
        "from utils import RATE\ndef f(): return RATE",
        "def f():\n  import utils\n  return utils.RATE",
        "lazy import utils\ndef f(): return utils.RATE",
        "lazy from utils import RATE\ndef f(): return RATE",
        "from . import utils\ndef f(): return utils.RATE",
        "import lib.rates\ndef f(): return lib.rates.RATE",
    ],
)
def test_each_directory_has_its_own_siblings(source):
    for rate, directory in enumerate(("a", "b")):
        files = {"tools.py": source, "utils.py": f"RATE = {rate}", "lib/rates.py": "from utils import RATE"}
        write_files({f"{directory}/{name}": text for name, text in files.items()})
    machine = "- parallel: [{id: a, call: './a/tools.py:f'}, {id: b, call: './b/tools.py:f'}]"
    assert_run_result(machine, {"a": {"result": 0}, "b": {"result": 1}})
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("utils")


@pytest.mark.parametrize("reference", ["./shop/stock.py:f", "shop.stock:f"])
@pytest.mark.parametrize("package_files", [{}, {"shop/__init__.py": ""}])
@pytest.mark.parametrize("imports", ["from shop import stock", "import shop.stock as stock"])
def test_file_is_one_module(reference, package_files, imports):
    write_files(package_files)
    write_test_file("ITEMS = []\ndef f(): return ITEMS", "shop/stock.py")
    write_test_file(f"{imports}\ndef add(): stock.ITEMS.append(1)", "cart.py")
    assert_run_result(
        f"steps: [{{call: '{reference}'}}, {{call: './cart.py:add'}}, {{call: '{reference}'}}]", {"result": [1]}
    )


def test_circular_siblings_import():
    write_files({"a.py": "import b\ndef f(): return b.a.f is f", "b.py": "import a"})
    assert_run_result("- call: ./a.py:f", {"result": True})


@pytest.mark.parametrize("name", ["my-tools.py", "tools.v2.py", "json.py", "shop/__init__.py"])
def test_tool_file_may_have_any_name(name):
    write_test_file("import json\ndef f(): return json.dumps(1)", name)
    assert_run_result(f"- call: ./{name}:f", {"result": "1"})


@pytest.mark.parametrize("module", ["stock", "shop.stock"])
@pytest.mark.parametrize("statements", ["{imports}; {load}", "{load}; {imports}"])
def test_host_application_shares_the_module(module, statements):
    path = module.replace(".", "/") + ".py"
    write_files({path: "ITEMS = []\ndef f(): return ITEMS", "m.yaml": f"steps: [{{call: './{path}:f'}}]"})
    setup = statements.format(imports=f"import {module}", load="machine = engine.load('m.yaml')")
    run_script(f"import engine; {setup}; {module}.ITEMS.append(1); assert machine.run().output == {{'result': [1]}}")


def test_host_script_is_not_executed_twice():
    write_test_file("steps: [{call: './app.py:f'}]", "m.yaml")
    run_script(
        "import engine\ndef f(): return __name__\nassert engine.load('m.yaml').run().output['result'] == __name__"
    )


def test_edit_to_transitive_helper_is_reloaded():
    write_files(
        {
            "tools.py": "from lib import rates\ndef f(): return rates.RATE",
            "lib/rates.py": "from base import RATE",
            "base.py": "RATE = 1",
        }
    )
    path = write_test_file("steps: [{call: './tools.py:f'}]")
    loader = MachineLoader()
    first_result = loader.load_machine(path)
    assert loader.load_machine(path) is first_result
    write_test_file("RATE = 22", "base.py")
    assert engine.Machine(loader.load_machine(path).require_program(), []).run().output == {"result": 22}


def test_runs_share_module_level_asyncio_object():
    source = """
        import asyncio
        lock = asyncio.Lock()
        async def f():
            async with lock:
                await asyncio.sleep(0)
    """
    write_test_file(source, "tools.py")
    machine = engine.load(write_test_file("steps: [{for_each: range(9), concurrency: 9, do: {call: './tools.py:f'}}]"))
    with ThreadPoolExecutor(2) as executor:
        outputs = list(executor.map(lambda _: machine.run().output, range(4)))
    assert outputs == [[{"result": None}] * 9] * 4


def test_timeout_waits_for_cleanup_of_async_tool():
    source = """
        import asyncio
        log = []
        async def f():
            try:
                await asyncio.Event().wait()
            finally:
                await asyncio.sleep(0)
                log.append("closed")
        def get_log(): return log
    """
    write_test_file(source, "tools.py")
    machine = "steps: [{call: './tools.py:f', timeout: 0.05, idempotent: true, on_error: {call: './tools.py:get_log'}}]"
    assert engine.load(write_test_file(machine)).run().output == {"result": ["closed"]}


def test_async_tool_can_start_a_synchronous_run():
    source = "import engine\nasync def inner(): return 1\nasync def f(): return engine.load('inner.yaml').run().output"
    write_files({"tools.py": source, "inner.yaml": "steps: [{call: './tools.py:inner'}]"})
    assert engine.load(write_test_file("steps: [{call: './tools.py:f'}]")).run().output == {"result": 1}


def assert_write_result(path, expected):
    tools = "import helper\ndef f():\n  try: import optional\n  except ImportError: pass"
    write_files({"tools.py": tools, "helper.py": "def g(): import deferred", "deferred.py": "", "env/pyvenv.cfg": ""})
    steps = f"[{{call: './tools.py:f'}}, {{call: std/write_file, with: {{path: {path}, content: ''}}}}]"
    assert_run_result(f"permissions: {{write: allow}}\nsteps: {steps}", expected)


@pytest.mark.parametrize(
    "path",
    [
        "helper.py",
        "helper/__init__.py",
        "helper.abi3.so",
        "deferred.py",
        "optional.py",
        "optional.pyc",
        "__init__.py",
        "env/lib/site-packages/a.pth",
        "env/bin/activate",
    ],
)
def test_importable_file_is_protected(path):
    assert_write_result(path, ExpectedError("permission", "is protected"))


@pytest.mark.parametrize("path", ["aiodns.py", "src/helper.py", "helper.txt"])
def test_file_that_nothing_imports_is_writable(path):
    assert_write_result(path, {"path": path, "bytes": 0})


@pytest.mark.parametrize("path", ["aiodns.py", "aiodns/__init__.py"])
def test_top_level_module_on_host_import_path_is_protected(path, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "aiodns", raising=False)
    machine = f"permissions: {{write: allow}}\nsteps: [{{call: std/write_file, with: {{path: {path}, content: ''}}}}]"
    assert_run_result(machine, ExpectedError("permission", "sys.path"))


def test_python_dash_m_does_not_import_from_current_directory(tmp_path):
    write_files({"yaml.py": "open('executed', 'w')", "m.yaml": "steps: [{compute: 1}]"})
    subprocess.run([sys.executable, "-m", "engine", "check", "m.yaml"], check=True, capture_output=True)
    assert not (tmp_path / "executed").exists()


def test_lone_synchronous_run_calls_async_tools_on_the_calling_thread():
    write_test_file("import threading\nasync def f(): return threading.get_ident()", "tools.py")
    machine = engine.load(write_test_file("steps: [{call: './tools.py:f'}]"))
    assert machine.run().output == {"result": threading.get_ident()}


def test_concurrent_run_finishes_after_the_run_that_drove_the_shared_loop():
    source = """
        import asyncio, pathlib
        second_started = asyncio.Event()
        async def first():
            pathlib.Path("first_started").touch()
            await second_started.wait()
        async def second():
            second_started.set()
            while not pathlib.Path("first_returned").exists():
                await asyncio.sleep(0.001)
            return "finished"
    """
    write_test_file(source, "tools.py")
    first, second = (
        engine.load(write_test_file(f"steps: [{{call: './tools.py:{name}'}}]", f"{name}.yaml"))
        for name in ("first", "second")
    )
    with ThreadPoolExecutor(2) as executor:
        first_run = executor.submit(first.run)
        wait_until(Path("first_started").exists)
        second_run = executor.submit(second.run)
        first_run.result(60)
        Path("first_returned").touch()
        assert second_run.result(60).output == {"result": "finished"}
