import importlib
import sys

import cuda.core
import pytest


@pytest.mark.parametrize("version", ["0.3.2", "1.0.0", "1.1.9"])
def test_an_old_cuda_core_is_refused_by_name(version, monkeypatch):
    monkeypatch.setattr(cuda.core, "__version__", version)
    monkeypatch.delitem(sys.modules, "vmmem.integrations.cuda_core", raising=False)
    with pytest.raises(ImportError, match=f"cuda-core 1.2 or later, but {version} is installed"):
        importlib.import_module("vmmem.integrations.cuda_core")
