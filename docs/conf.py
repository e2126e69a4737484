import vmmem

project = "vmmem"
release = vmmem.__version__
html_theme = "furo"
html_show_copyright = False
extensions = ["sphinx.ext.autodoc", "sphinx.ext.doctest", "hawkmoth"]

autodoc_member_order = "bysource"
autodoc_mock_imports = ["torch", "onnxruntime", "tvm", "cupy", "prometheus_client"]
autodoc_typehints = "none"
doctest_global_setup = "import numpy as np\nimport vmmem\nMiB = 2**20"

hawkmoth_root = vmmem.include_dir()
hawkmoth_compiler = "cc"  # asked for the system headers, which the libclang wheel lacks
