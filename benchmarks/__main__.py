import sys
import warnings

import torch

from benchmarks import auto, memory, overhead, resumes, scale, scans, steady, tuning
from datafetch import compiled

PARTS = {
    part.__name__: part
    for part in (
        *(steady.jpeg, steady.harder, overhead.heavy, overhead.text, memory.peak, memory.million, memory.files),
        *(tuning.tuning, scale.ranks, scale.merge, scale.pipe, overhead.tiny, overhead.peers),
        *(scans.scan_cost, scans.scan_growth, auto.auto, auto.journal_size, auto.million_steps),
        resumes.resumes,
    )
}

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(PARTS):
        sys.exit(f"Unknown parts: {', '.join(unknown)}. Choose from: {', '.join(PARTS)}.")
    warnings.simplefilter("ignore")
    # As in a worker. Idle OpenMP threads spin, which would count as CPU time.
    torch.set_num_threads(1)
    print("The C extension is in use." if compiled.folder_in_use() else "The C extension is not in use.")
    for name in sys.argv[1:] or PARTS:
        PARTS[name]()
