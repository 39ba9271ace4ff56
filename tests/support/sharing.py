"""Settings under which the processes of several tests share few cores without waste. Their children inherit them."""

import os


def share_cores():
    # Most of what a large tensor costs on the CPU is the faults of its small pages.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    # Threads that spin while they wait would take the cores from other tests.
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")
    # gloo's network thread spins on a lock, whose holder it has just pushed off the core. This policy never pushes.
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
