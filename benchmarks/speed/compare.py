"""Times the engine and its peers on the same verified workloads. Linux only.

The latest release of each peer is installed into its own virtual environment. Every sample is a fresh process, and the
frameworks are interleaved, so that noise affects all of them equally.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import report


class Workload(NamedTuple):
    size: int
    frameworks: list[str]
    samples_per_repeat: int = 2


SCRIPT_DIRECTORY = Path(__file__).parent.resolve()
PEERS_DIRECTORY = SCRIPT_DIRECTORY.parents[1] / ".peers"
PEER_REQUIREMENTS = {
    "langgraph": ["langgraph", "langchain", "langchain-openai", "langgraph-checkpoint-sqlite"],
    "pydantic_ai": ["pydantic-ai-slim[openai]"],
    "openai_agents": ["openai-agents"],
    "burr": ["apache-burr", "openai"],
    "flatmachines": ["flatmachines", "flatagents[litellm]"],
}
AGENT_FRAMEWORKS = ["engine", *PEER_REQUIREMENTS, "sdk"]
WORKLOADS = {
    "loop": Workload(1000, ["engine", "langgraph", "pydantic_ai", "burr", "flatmachines"], samples_per_repeat=15),
    "durable": Workload(1000, ["engine", "langgraph", "burr", "flatmachines"]),
    "synced": Workload(1000, ["engine"]),
    "turn": Workload(100, AGENT_FRAMEWORKS, samples_per_repeat=3),
    "crowd": Workload(500, AGENT_FRAMEWORKS, samples_per_repeat=1),
    "process": Workload(1, ["command", *AGENT_FRAMEWORKS], samples_per_repeat=10),
}
OFFLINE_ENVIRONMENT = {  # no peer may spend time on telemetry or downloads
    "DO_NOT_TRACK": "1",
    "FLATAGENTS_LOG_LEVEL": "ERROR",
    "FLATAGENTS_METRICS_ENABLED": "false",
    "HF_HUB_OFFLINE": "1",
    "LANGSMITH_TRACING": "false",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "OTEL_SDK_DISABLED": "true",
}


def prepare_interpreter(framework):
    """Return the Python executable for `framework`, creating a peer's virtual environment on first use."""
    if framework not in PEER_REQUIREMENTS:
        return sys.executable
    python = PEERS_DIRECTORY / framework / "bin" / "python"
    if not (stamp_file := python.with_name("installed")).exists():
        subprocess.run([sys.executable, "-m", "venv", python.parents[1]], check=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", *PEER_REQUIREMENTS[framework]], check=True)
        stamp_file.touch()
    return python


def get_versions(framework):
    names = [requirement.partition("[")[0] for requirement in PEER_REQUIREMENTS.get(framework, ["engine", "openai"])]
    script = "import sys, importlib.metadata as m; print(', '.join(f'{n} {m.version(n)}' for n in sys.argv[1:]))"
    return subprocess.check_output([prepare_interpreter(framework), "-c", script, *names], text=True).strip()


def take_sample(framework, workload_name, size, environment, profile=False):
    """Run one workload in a fresh process, and return its metrics or, with `profile`, its CPU shares."""
    if framework == "command":
        arguments = ["-m", "engine", "run", SCRIPT_DIRECTORY / "agent.yaml", "--model", "openai:adds-1-0"]
    else:
        arguments = [SCRIPT_DIRECTORY / "sample.py", framework, workload_name, str(size)]
    if profile:
        arguments.insert(0, SCRIPT_DIRECTORY / "profiler.py")
    command = [prepare_interpreter(framework), *arguments]
    with tempfile.TemporaryDirectory() as directory, tempfile.TemporaryFile("w+") as stderr:
        process = subprocess.Popen(
            command, cwd=directory, env=environment, stdout=subprocess.PIPE, stderr=stderr, text=True
        )
        with process.stdout:
            output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode or (framework == "command" and json.loads(output) != {"text": "done"}):
            stderr.seek(0)
            sys.exit(f"{framework} failed on workload {workload_name}:\n{output}{stderr.read()[-2000:]}")
        if profile:
            return json.loads(Path(directory, "profile.json").read_text())
    metrics = {} if framework == "command" else json.loads(output.splitlines()[-1])
    return {"cpu": usage.ru_utime + usage.ru_stime, "memory": usage.ru_maxrss * 1024} | metrics


def select_frameworks(workload, options):
    if options.profile:
        return [name for name in workload.frameworks if name in ("engine", "command")]
    return [name for name in workload.frameworks if name not in PEER_REQUIREMENTS or not options.no_peers]


def measure_workload(name, options, environment):
    """Return the mean of each metric, by framework."""
    workload = WORKLOADS[name]
    frameworks = select_frameworks(workload, options)
    size = max(workload.size // options.shrink, 1)
    if name == "process":
        for framework in frameworks:
            take_sample(framework, name, size, environment)  # compiles its bytecode
    samples = defaultdict(list)
    for _ in range(options.repeat * workload.samples_per_repeat):
        for framework in frameworks:
            samples[framework].append(take_sample(framework, name, size, environment, options.profile))
            print(name, framework, samples[framework][-1], file=sys.stderr)
    return {framework: average_metrics(framework_samples) for framework, framework_samples in samples.items()}


def average_metrics(samples):
    return {metric: fmean(sample[metric] for sample in samples) for metric in samples[0]}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", action="append", choices=WORKLOADS, help="run only these workloads")
    parser.add_argument("--repeat", type=int, default=2, help="multiply the number of samples per mean by this")
    parser.add_argument("--shrink", type=int, default=1, help="divide every workload size by this")
    parser.add_argument("--no-peers", action="store_true", help="run only the engine and the bare SDK")
    parser.add_argument("--profile", action="store_true", help="report the engine's CPU time by component instead")
    parser.add_argument("--chart", type=Path, help="write an SVG chart to this path")
    options = parser.parse_args()
    with subprocess.Popen([sys.executable, SCRIPT_DIRECTORY / "model_server.py"], stdout=subprocess.PIPE) as server:
        try:
            environment = OFFLINE_ENVIRONMENT | {
                "PATH": os.defpath,
                "OPENAI_BASE_URL": f"http://127.0.0.1:{int(server.stdout.readline())}/v1",
                "OPENAI_API_KEY": "only-for-the-loopback",
            }
            results = {name: measure_workload(name, options, environment) for name in options.workload or WORKLOADS}
        finally:
            server.kill()
    if options.profile:
        print(report.format_profile_table(results))
        return
    print(report.format_results_table(results))
    frameworks = ["engine"] if options.no_peers else ["engine", *PEER_REQUIREMENTS]
    print(f"\nPython {sys.version.split()[0]};", "; ".join(map(get_versions, frameworks)))
    if options.chart:
        options.chart.write_text(report.render_chart(results), encoding="utf-8")


if __name__ == "__main__":
    main()
