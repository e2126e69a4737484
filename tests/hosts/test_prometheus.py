import importlib
import json

import pytest
from support import MIB, process_bytes, run_python

import vmmem

pytestmark = pytest.mark.peers


@pytest.fixture
def client():
    return importlib.import_module("prometheus_client")


def scrape(registry):
    samples = [sample for family in registry.collect() for sample in family.samples]
    return {s.name.removeprefix("vmmem_"): s.value for s in samples if "vmmem" in s.name}


def test_a_scrape_has_the_present_figures(client, manager):
    registry = client.CollectorRegistry()
    with vmmem.integrations.prometheus.install(registry) as hook:
        pool, before = hook.allocator, scrape(registry)
        assert pool is manager.get_allocator("cpu", "pooled")
        array = pool.empty(3 * MIB, "uint8")
        with pytest.raises(MemoryError):
            pool.empty(2**56, "uint8")
        after = scrape(registry)
        assert b"# TYPE vmmem_refusals_total counter" in client.generate_latest(registry)
    assert after["live_bytes"] == pool.stats().live_bytes >= array.nbytes
    assert after["idle_bytes"] == after["reserved_bytes"] - after["live_bytes"]
    assert after["rss_bytes"] == pytest.approx(process_bytes("VmRSS"), rel=0.2)
    assert after["refusals_total"] == before["refusals_total"] + 1
    assert scrape(registry) == {}


def test_a_second_install_is_the_first(client):
    install = vmmem.integrations.prometheus.install
    with install() as first, install(client.CollectorRegistry()) as other:
        assert install(client.REGISTRY) is first is not other
    with install() as later:
        first.uninstall()
        assert later.installed
        assert len(scrape(client.REGISTRY)) == 5


def test_a_bad_registry_and_a_name_that_is_taken(client):
    with pytest.raises(TypeError, match="registry must be a CollectorRegistry"):
        vmmem.integrations.prometheus.install("default")
    client.Gauge("vmmem_rss_bytes", "Another's.", registry=(registry := client.CollectorRegistry()))
    with pytest.raises(vmmem.HookError, match="vmmem_rss_bytes"):
        vmmem.integrations.prometheus.install(registry)


def test_a_missing_client_names_the_extra():
    output = run_python("""
        sys.modules["prometheus_client"] = None
        try:
            vmmem.integrations.prometheus
        except ImportError as error:
            print(error)
    """)
    assert "[prometheus] extra" in output


WORKERS = """
import json, warnings
from prometheus_client import CollectorRegistry, multiprocess
warnings.simplefilter("ignore", DeprecationWarning)  # of forking with a thread

def values(name):
    samples = [sample for family in registry.collect() for sample in family.samples]
    return {sample.labels.get("pid"): sample.value for sample in samples if sample.name == name}

def refuse():
    with contextlib.suppress(MemoryError):
        vmmem.empty(2**56, "uint8")

multiprocess.MultiProcessCollector(registry := CollectorRegistry())
vmmem.integrations.prometheus._WRITE_SECONDS = 0.01
refuse()
hook = vmmem.integrations.prometheus.install()
assert vmmem.integrations.prometheus.install(registry) is hook
reading, writing = os.pipe()
if not (worker := os.fork()):
    os.close(writing)
    kept = vmmem.empty(MIB, "uint8")
    refuse()
    os.read(reading, 1)
    sys.exit()
wait_until(lambda: values("vmmem_live_bytes") == {str(os.getpid()): 0, str(worker): MIB})
os.close(writing)
os.waitpid(worker, 0)
refuse()
hook.uninstall()
print(json.dumps([list(values(f"vmmem_{n}").values()) for n in ("rss_bytes", "refusals_total")]))
"""


def test_in_multiprocess_mode_one_worker_reports_all(tmp_path):
    output = run_python(WORKERS, env={"PROMETHEUS_MULTIPROC_DIR": str(tmp_path)})
    assert json.loads(output) == [[0, 0], [3]]
