"""JAX, TensorFlow and XGBoost train one model across hosts whose names map to loopback."""

import subprocess
import sys

import pytest
from support.environments import python_with
from support.one_model import alone, assert_failure_is_named_and_stop_is_prompt, assert_one_model, results

pytestmark = pytest.mark.heavy

# Nothing listens there, so a rank that took the site's proxy to its peers would never reach them.
SITE_PROXY = {"http_proxy": "http://127.0.0.1:9", "https_proxy": "http://127.0.0.1:9"}
FORWARDER = """
import asyncio, sys
async def copy(reader, writer):
    try:
        while data := await reader.read(65536):
            writer.write(data)
    finally:
        writer.close()
async def join(reader, writer):
    answers, onward = await asyncio.open_connection(*sys.argv[1].rsplit(":", 1))
    await asyncio.gather(copy(reader, onward), copy(answers, writer), return_exceptions=True)
async def main():
    async with await asyncio.start_server(join, "0.0.0.0", 443):
        print("up", flush=True)
        await asyncio.to_thread(sys.stdin.read)
asyncio.run(main())
"""


def train(cluster, framework, *words):
    job = cluster.submit("--retries", 0, *words)
    assert cluster.wait_for_end(job)["spec"]["framework"] == framework
    return results(cluster, job)


def assert_the_example_matches_a_gang_of_one(cluster, framework, nodes):
    cluster.copy(f"frameworks/{framework}_digits.py")
    words = ("--python", python_with("others"), f"{framework}_digits.py")
    ranks, (whole,) = (train(cluster, framework, "-N", size, *words) for size in (nodes, 1))
    assert_one_model(ranks, whole)


def test_jax_initializes_with_no_arguments_and_trains_one_model(hosts):
    hosts.add_nodes(2, env=SITE_PROXY)

    assert_the_example_matches_a_gang_of_one(hosts, "jax", nodes=2)


def test_jax_fails_with_a_verdict_and_stops_on_the_signal(hosts):
    hosts.add_nodes(2)
    prelude = """
        import jax
        from jax.experimental.multihost_utils import process_allgather
        jax.distributed.initialize()
        step = lambda: process_allgather(1)
        """
    assert_failure_is_named_and_stop_is_prompt(hosts, prelude, "--python", python_with("others"))


def test_tensorflow_trains_one_keras_model(hosts):
    python = python_with("tensorflow")
    hosts.add_nodes(2, env=SITE_PROXY)
    hosts.copy("frameworks/tensorflow_digits.py")

    ranks = train(hosts, "tensorflow", "-N", 2, "--python", python, "tensorflow_digits.py")

    assert_one_model(ranks, alone(hosts, python, "tensorflow_digits.py"))


def test_tensorflow_fails_with_a_verdict_and_stops_on_the_signal(hosts):
    hosts.add_nodes(2)
    prelude = """
        import tensorflow as tf
        strategy = tf.distribute.MultiWorkerMirroredStrategy()
        step = tf.function(lambda: strategy.reduce("SUM", strategy.run(lambda: tf.constant(1.0)), None))
        """
    assert_failure_is_named_and_stop_is_prompt(hosts, prelude, "--python", python_with("tensorflow"))


@pytest.fixture
def proxy_url(hosts):
    """The only way from other hosts to the server, at an address that neither it nor any node owns."""
    proxy, server = hosts.lan.host("proxy"), hosts.lan.host("server")
    server.firewall(f"ip saddr != {{ {proxy.address}, {server.address} }} drop")
    argv = [*proxy.enter, sys.executable, "-c", FORWARDER, hosts.url.partition("://")[2]]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as forwarder:
        assert forwarder.stdout.readline() == b"up\n"
        yield f"https://{proxy.address}"
        forwarder.kill()


def test_xgboost_workers_join_the_tracker_with_the_server_behind_a_proxy(hosts, proxy_url):
    hosts.add_nodes(3, "--server", proxy_url)

    # No rank has seen more than four of the ten digits.
    assert_the_example_matches_a_gang_of_one(hosts, "xgboost", nodes=3)


def test_an_xgboost_script_that_enters_no_communicator_joins_all_the_same(hosts):
    hosts.add_nodes(2)
    hosts.write(
        "plain.py",
        """
        import os, numpy as np, xgboost as xgb
        rank = int(os.environ["RANK"])
        x = np.full((50, 1), rank)
        model = xgb.XGBRegressor(n_estimators=30).fit(x, 10.0 * x[:, 0])
        print("predicts", [round(value) for value in model.predict(np.arange(4)[:, None]).tolist()])
        """,
    )

    output = hosts.gang("run", "-N", 2, "--procs", 2, "--python", python_with("others"), "plain.py").stdout

    assert output.count("predicts [0, 10, 20, 30]") == 4


@pytest.mark.parametrize(
    "joining", ["", "with xgb.collective.CommunicatorContext(**tracker):\n"], ids=["unasked", "asked"]
)
def test_xgboost_fails_with_a_verdict_and_stops_on_the_signal(hosts, joining):
    hosts.add_nodes(2)
    prelude = (
        "import os, numpy as np, xgboost as xgb\n"
        "tracker = {name: value for name, value in os.environ.items() if name.startswith('DMLC_')}\n"
        "step = lambda: xgb.train({}, xgb.DMatrix(np.eye(3), np.arange(3)), 1)\n"
    )
    assert_failure_is_named_and_stop_is_prompt(hosts, prelude + joining, "--python", python_with("others"))
