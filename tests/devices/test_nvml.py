import json

import pytest
import torch

from exporter.devices.hardware import HardwareLookup
from exporter.runtime.errors import ErrorReporter
from tests.support.models import Loop, mlp
from tests.support.nvml import pretend_gpu
from tests.support.processes import Scrape, python

RUN = """
    import json, os, pathlib, torch
    from exporter.devices import sensors
    from tests.support.models import Loop, mlp
    from tests.support.nvml import pretend_gpu
    from tests.support.processes import Scrape, eventually

    sensors.POLL_SECONDS = 0.02
    pretend_gpu({uuid!r}, sm_count={sm_count})
    loop = Loop(mlp(), peak_flops=None)

    def show(ready):
        loop.step(torch.ones(2, 16)), loop.step(torch.ones(2, 16))
        eventually(lambda: ready(*loop.agent.snapshot().gpus.values()) if loop.agent.snapshot().gpus else None)
        print(json.dumps([(s.name, s.labels, s.value) for s in Scrape(loop.agent.port).samples]))
"""


def scrapes(code, library, **variables):
    lines = python(code, LD_LIBRARY_PATH=library, **variables).stdout.splitlines()
    return [
        {(name, labels.get("reason")): (labels, value) for name, labels, value in json.loads(line)} for line in lines
    ]


@pytest.mark.slow
def test_a_gpu_is_identified_and_read_until_it_disappears(nvml_library, tmp_path):
    steps = """
    state = pathlib.Path(os.environ["FAKE_NVML_STATE"])
    show(lambda gpu: "tensor_active_ratio" in gpu)
    state.write_text("hot")
    eventually(lambda: loop.agent.snapshot().gpu_throttling["GPU-aaaa"]["thermal"])
    show(lambda gpu: gpu["clock_hertz"] < 1e9)
    state.write_text("lost")
    show(lambda gpu: not gpu)
    """
    code = RUN.format(uuid="aaaa", sm_count=132) + steps
    healthy, hot, lost = scrapes(code, nvml_library, FAKE_NVML_STATE=tmp_path / "state")
    info = healthy["training_info", None][0]
    assert (info["device"], info["peak_source"], info["peak_dtype"], info["dtype"]) == (
        "NVIDIA H200",
        "table",
        "bf16",
        "fp32",
    )
    expected = {"power_watts": 650.5, "energy_joules_total": 9000, "clock_hertz": 1.98e9, "temperature_celsius": 60}
    expected |= {"memory_used_bytes": 3000, "memory_capacity_bytes": 4000, "tensor_active_ratio": 0.42}
    assert {name: healthy[f"training_gpu_{name}", None][1] for name in expected} == expected
    assert healthy["training_gpu_power_watts", None][0]["gpu_uuid"] == "GPU-aaaa"
    assert [scrape["training_gpu_throttled", "thermal"][1] for scrape in (healthy, hot)] == [0, 1]
    assert not [name for name, _ in lost if name.startswith(("training_gpu", "training_agent_errors"))]
    assert lost["training_peak_flops_per_second", None][1] == 989.4e12
    assert ("training_mfu_ratio", None) in lost


def test_a_mig_slice_gets_its_share_and_no_unsupported_reading(nvml_library):
    (scrape,) = scrapes(RUN.format(uuid="bbbb", sm_count=42) + "    show(lambda gpu: True)", nvml_library)
    assert scrape["training_peak_flops_per_second", None][1] == pytest.approx(312e12 * 42 / 108)
    assert not [name for name, _ in scrape if name.startswith(("training_gpu", "training_agent_errors"))]


def test_without_nvml_torch_names_the_card(monkeypatch, said):
    pretend_gpu("not-a-uuid", "NVIDIA L4", 58, monkeypatch.setattr)
    assert Loop(mlp(), peak_flops=None).step(torch.ones(2, 16)).now.peak_flops_per_second == 121e12
    assert len(said()) == 1
    assert "NVML" in said()[0]


def test_an_unknown_device_has_a_rate_but_no_mfu(monkeypatch, said):
    pretend_gpu(name="Acme Z1", replace=monkeypatch.setattr)
    monkeypatch.setattr(torch.version, "hip", "6.4")
    loop = Loop(mlp(), peak_flops=None)
    for _ in range(3):
        loop.step(torch.ones(2, 16))
    scrape = Scrape(loop.agent.port)
    assert scrape.value("training_achieved_flops_per_second") > 0
    assert scrape.value("training_mfu_unavailable", reason="unknown_device") == 1
    assert not scrape.all("training_mfu_ratio")
    assert not scrape.all("training_promised_flops_total")
    assert len(said()) == 1
    assert "peak_flops" in said()[0]


def test_severaldevices_of_one_process_sum_their_peaks(monkeypatch):
    from exporter.recording.models.run_info import devices_of

    pretend_gpu(name="AMD Instinct MI300X", sm_count=304, replace=monkeypatch.setattr)
    monkeypatch.setattr(torch.version, "hip", "6.4")
    devices = [torch.device("cuda", index) for index in range(4)]
    assert HardwareLookup(devices, None, None, ErrorReporter()).result().peak.flops_per_second == pytest.approx(
        4 * 1307.4e12
    )
    with torch._subclasses.FakeTensorMode():
        spread = torch.nn.ParameterList(torch.nn.Parameter(torch.empty(2, device=each), False) for each in devices)
    replicated = torch.nn.DataParallel(torch.nn.ParameterList(spread[:1]))
    replicated.device_ids = [0, 1, 2, 3]
    assert set(devices_of([spread])) == set(devices_of([replicated])) == set(devices)


def test_a_function_that_pynvml_lacks_costs_only_its_own_reading(nvml_library):
    code = """
        import pynvml
        from exporter.devices import nvml

        del pynvml.nvmlDeviceGetCurrentClocksEventReasons, pynvml.nvmlDeviceGetTemperature
        reading = nvml.all_gpus()[0].read()
        print(reading.throttled, "temperature_celsius" in reading.values, "power_watts" in reading.values)
    """
    assert python(code, LD_LIBRARY_PATH=nvml_library).stdout == "{} False True\n"
