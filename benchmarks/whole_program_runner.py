"""Runs one of whole_programs/ three times, and measures it. contenders.py starts it.

It has the command line and the output of measured_process.py. But it neither imports vmmem nor
installs a hook: that is left to the command that starts it.
"""

import importlib
import json
import sys
import time

from allocator_checks import require_whole_process
from process_status import proc_mib, reset_peak_rss


def main() -> None:
    allocator, malloc, job = sys.argv[1:]
    program = importlib.import_module(f"whole_programs.{json.loads(job)['module']}")
    reset_peak_rss()
    after_imports = proc_mib("status", "VmRSS")
    result = program.run()
    start = time.process_time()
    result += program.run() + program.run()
    figures = {
        "seconds": time.process_time() - start,
        "growth": proc_mib("status", "VmHWM") - after_imports,
        "after_imports": after_imports,
        "result": result,
    }
    require_whole_process(malloc, hooked=allocator == "vmmem")
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
