"""A planner that starts, switches and ends real processes while requests run."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

from cluster_harness import Cluster
from graphs import SIM, Stream, ids, nodes, reload, scale, settled, steady_load, texts, write_graph
from harness import ROOT, Server, eventually, is_running, settings

AUTOSCALE = ROOT / "configs/autoscale.yaml"
PAIRED = ("gateway -> router -> prefill -> decode",)
PLANNER = {"kind": "planner", "interval": "100ms", "scale_down_delay": "500ms", "idle_delay": "500ms"}
PATIENT = {"kind": "gateway", "slo_ttft": "10s", "slo_itl": "1s"}


def ready(server, name):
    return [replica for replica in nodes(server)[name]["replicas"] if replica["state"] == "ready"]


def test_the_real_model_is_scaled_up_under_load_and_down_to_zero_after_it(real_model):
    quick = [f"planner.{key}={value}" for key, value in PLANNER.items() if key != "kind"]
    narrow = [f"{node}.max_batch=1" for node in ("prefill", "decode")]
    with Server(AUTOSCALE, *settings(*quick, *narrow, "planner.gpu_budget=3")) as server:
        with steady_load(server, clients=4, prompt="Count the waves.", max_tokens=12):
            workers = eventually(lambda: len(ready(server, "decode")) == 2 and server.replicas("decode"), "it grows")
        settled(server, "decode", 0)
        settled(server, "prefill", 0)
        eventually(lambda: not any(is_running(worker["pid"]) for worker in workers), "the processes end")
        assert server.chat("Hello", max_tokens=2).usage.completion_tokens == 2
        assert "the planner scales decode from 0 to" in server.log()


def test_a_pool_shrinks_around_long_generations_and_none_of_them_changes(tmp_path):
    worker = {**SIM, "replicas": 2, "sim_step": "10ms"}
    graph = write_graph(tmp_path / "g.yaml", gateway=PATIENT, planner={**PLANNER, "replicas": 0}, decode=worker)
    fields = [{"prompt": f"{number} waves", "max_tokens": 600, "seed": 1} for number in range(2)]
    with Server(graph, *settings("router.policy=round-robin")) as server, ThreadPoolExecutor() as pool:
        streams = [pool.submit(Stream(server, **each).texts) for each in fields]
        assert [replica["active_requests"] for replica in ready(server, "decode")] == [1, 1]
        assert scale(server, "planner", 2) == 400
        assert scale(server, "planner", 1) == 200
        settled(server, "decode", 1)
        undisturbed = pool.map(lambda each: texts(server.complete(**each)), fields)
        assert [each.result() for each in streams] == list(undisturbed)
        eventually(lambda: "moves=1" in server.log(), "the log has the stream that was moved")


def test_a_spare_worker_switches_roles_in_its_own_process_and_restarts_in_the_new_one(tmp_path):
    worker = {**SIM, "sim_prefill_rate": 2000}
    graph = write_graph(
        tmp_path / "g.yaml",
        PAIRED,
        gateway={**PATIENT, "slo_ttft": "500ms"},
        planner={**PLANNER, "gpu_budget": 3, "scale_down_delay": "1h"},
        prefill={**worker, "kind": "prefill"},
        decode={**worker, "replicas": 2},
    )
    with Server(graph, deaths_expected=True) as server, ThreadPoolExecutor(8) as pool:
        before = {replica["id"]: replica["pid"] for replica in server.replicas("decode")}

        def burst():
            prompts = [os.urandom(200).hex() for _ in range(8)]
            assert all(pool.map(lambda prompt: server.complete(prompt, max_tokens=2).choices[0].text, prompts))
            return [replica for replica in server.replicas("prefill") if replica["id"] in before]

        with steady_load(server, clients=2, max_tokens=100):
            (switched,) = eventually(burst, "a decode worker turns to prefill")
            assert switched["pid"] == before[switched["id"]]
            burst()
        assert " is lost" not in server.log()
        assert scale(server, "planner", 0) == 200
        settled(server, "planner", 0)
        os.kill(switched["pid"], signal.SIGKILL)
        settled(server, "prefill", 2, without={switched["id"]})
        settled(server, "decode", 1)


def test_a_pool_at_zero_looks_healthy_and_wakes_for_each_request(tmp_path):
    gateway = {"kind": "gateway", "failover_timeout": "1s"}
    worker = {**SIM, "replicas": 0, "min_replicas": 0}
    graph = write_graph(
        tmp_path / "g.yaml",
        PAIRED,
        gateway=gateway,
        planner=PLANNER,
        prefill={**worker, "kind": "prefill"},
        decode=worker,
    )
    with Server(graph) as server:
        for _ in range(2):
            settled(server, "decode", 0)
            settled(server, "prefill", 0)
            assert server.request("/health")[0] == 200
            assert json.loads(server.request("/v1/models")[1])["data"][0]["id"] == "sim"
            assert server.complete("Wake up", max_tokens=3).usage.completion_tokens == 3

        settled(server, "decode", 0)
        assert scale(server, "planner", 0) == 200
        eventually(lambda: server.request("/health")[0] == 503, "nobody is left to wake the pool")


def test_a_pool_that_cannot_start_fails_its_requests(real_model, tmp_path):
    broken = tmp_path / "model"
    broken.mkdir()
    for file in real_model.glob("*.json"):
        (broken / file.name).symlink_to(file)
    (broken / "model.safetensors").write_text("not weights")
    worker = {"kind": "decode", "model": str(broken), "replicas": 0, "min_replicas": 0, "restart_backoff": "1ms"}
    with Server(write_graph(tmp_path / "g.yaml", planner=PLANNER, decode=worker), deaths_expected=True) as server:
        status, reply = server.request("/v1/completions", {"prompt": "Wake up"})
        assert (status, "'decode' has no replica that is ready, and is in a crash loop" in reply) == (503, True), reply


def test_advice_changes_nothing_until_a_reload_lets_the_planner_act(tmp_path):
    def write(advise_only):
        planner = {**PLANNER, "advise_only": advise_only}
        return write_graph(tmp_path / "g.yaml", planner=planner, decode={**SIM, "replicas": 2})

    with Server(write(True)) as server:
        before = ids(server)
        eventually(lambda: "the planner advises scaling decode from 2 to 1" in server.log(), "it advises")
        assert (ids(server), nodes(server)["decode"]["wanted"]) == (before, 2)
        write(False)
        assert "reloaded" in reload(server)
        assert settled(server, "decode", 1)[0]["id"] in before["decode"]
        settled(server, "planner", 1, without=before["planner"])


def test_one_planner_leads_a_cluster_and_another_takes_over_when_its_host_dies(tmp_path):
    graph = write_graph(tmp_path / "g.yaml", planner=PLANNER, decode={**SIM, "placement": "thread", "min_replicas": 3})
    with Cluster(tmp_path, graph.read_text()) as cluster:
        cluster.etcd.start()
        front = cluster.start("gateway,router,decode").wait()
        cluster.start("decode").wait()
        front.await_ready(decode=2)
        leader = cluster.start("planner")
        leader.await_log("leads the cluster")
        standby = cluster.start("planner")
        front.await_ready(decode=3, planner=2)
        assert nodes(front)["decode"]["wanted"] == 3
        assert "leads" not in standby.log()

        leader.kill()
        assert scale(front, "decode", 1) == 200
        standby.await_log("the planner scales decode from 2 to 3")
        front.await_ready(decode=3)
        assert "which this host's graph does not have" not in front.log()
