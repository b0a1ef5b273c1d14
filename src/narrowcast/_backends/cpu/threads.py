"""Runs a kernel's items on several threads, none of which holds the GIL.

Waking a Python thread takes longer than converting a million values, so the workers are native code. They spin for a
moment after a job, and then sleep on one of CPython's portable locks.

    job     kernel, items, chunk, workers, pool, then the kernel's arguments
    pool    busy, job; next item; then for each worker: state, lock, pool. A semicolon starts a new cache line.

Everyone takes chunks of items from one counter. The caller works too, and never waits for a worker that has not
started. For example, 12 items in chunks of 4, with worker A still spinning and worker B asleep:

    caller                                      A                           B
    busy 0 -> 1; writes the job; next = 0       IDLE                        ASLEEP
    A: IDLE -> ASKED                            ASKED -> RUNNING
    B: ASLEEP -> ASKED; releases B's lock       takes items 0 to 3
    takes items 4 to 7                          takes items 8 to 11
    finds no items left
    B: ASKED -> IDLE, which cancels it
    A is RUNNING, so spins                      RUNNING -> IDLE
    busy 1 -> 0; returns                                                    wakes, sees IDLE, and spins

A worker's claim and the caller's cancellation are both a compare-and-swap from ASKED, so exactly one of them wins. That
is why no worker can touch a job after its caller has returned. A caller that finds the pool busy runs its job alone.

`run_in_team` runs a job on another library's OpenMP threads instead. It takes `GOMP_parallel` in the pool's place.
"""

import ctypes
import os
from collections.abc import Callable
from typing import NamedTuple

from narrowcast._backends.cpu.compiler import Compiler
from narrowcast._backends.cpu.memory_limits import affordable_threads
from narrowcast._backends.cpu.target import Processor
from narrowcast._backends.locking import tracing_lock
from narrowcast._settings import MOST_THREADS

JOB_FIELDS = 5
_LINE = 16
"""64-bit fields in 128 bytes: neighbouring cache lines are fetched in pairs."""
_IDLE, _ASKED, _RUNNING, _ASLEEP = range(4)
_SPINS = 4000


class _Instructions(NamedTuple):
    """The LLVM IR that differs between processors."""

    reset_float_mode: str
    restore_float_mode: str
    pause: str
    declarations: str


_INSTRUCTIONS = {
    "x86_64": _Instructions(
        # 8064 masks every exception, rounds to nearest, and keeps subnormals.
        "%saved = alloca i32\n%plain = alloca i32\ncall void @llvm.x86.sse.stmxcsr(ptr %saved)\n"
        "store i32 8064, ptr %plain\ncall void @llvm.x86.sse.ldmxcsr(ptr %plain)",
        "call void @llvm.x86.sse.ldmxcsr(ptr %saved)",
        "call void @llvm.x86.sse2.pause()",
        "declare void @llvm.x86.sse.stmxcsr(ptr)\ndeclare void @llvm.x86.sse.ldmxcsr(ptr)\n"
        "declare void @llvm.x86.sse2.pause()",
    ),
    "aarch64": _Instructions(
        "%saved = call i64 @llvm.aarch64.get.fpcr()\ncall void @llvm.aarch64.set.fpcr(i64 0)",
        "call void @llvm.aarch64.set.fpcr(i64 %saved)",
        "call void @llvm.aarch64.isb(i32 15)",
        "declare i64 @llvm.aarch64.get.fpcr()\ndeclare void @llvm.aarch64.set.fpcr(i64)\n"
        "declare void @llvm.aarch64.isb(i32)",
    ),
}


def _field(name: str, base: str, index: int | str, type: str = "i64") -> str:
    return f"%{name}.at = getelementptr i64, ptr %{base}, i64 {index}\n%{name} = load {type}, ptr %{name}.at, align 1"


def _address_of(function: str) -> str:
    return f"inttoptr (i64 {ctypes.cast(getattr(ctypes.pythonapi, function), ctypes.c_void_p).value} to ptr)"


def source(processor: Processor) -> str:
    reset, restore, pause, declarations = _INSTRUCTIONS["x86_64" if processor.is_x86 else "aarch64"]
    return f"""
{declarations}

; Take chunks until none is left, with flush-to-zero off and rounding to nearest.
define internal void @take(ptr %job, ptr %next, i64 %chunk) noinline {{
  {reset}
  {_field("kernel", "job", 0, "ptr")}
  {_field("items", "job", 1)}
  %arguments = getelementptr i64, ptr %job, i64 {JOB_FIELDS}
  br label %again
again:
  %first = atomicrmw add ptr %next, i64 %chunk monotonic
  %more = icmp ult i64 %first, %items
  br i1 %more, label %work, label %done
work:
  %past = add i64 %first, %chunk
  %inside = icmp ult i64 %past, %items
  %end = select i1 %inside, i64 %past, i64 %items
  call void %kernel(ptr %arguments, i64 %first, i64 %end)
  br i1 %inside, label %again, label %done
done:
  {restore}
  ret void
}}

define void @worker(ptr %state) {{
start:
  {_field("lock", "state", 1, "ptr")}
  {_field("pool", "state", 2, "ptr")}
  %next = getelementptr i64, ptr %pool, i64 {_LINE}
  br label %look
look:
  %spins = phi i64 [0, %start], [%spun, %wait], [0, %work], [0, %sleep], [0, %tired], [0, %claim]
  %seen = load atomic i64, ptr %state monotonic, align 8
  %asked = icmp eq i64 %seen, {_ASKED}
  br i1 %asked, label %claim, label %wait
claim:
  %claiming = cmpxchg ptr %state, i64 {_ASKED}, i64 {_RUNNING} seq_cst seq_cst
  %claimed = extractvalue {{i64, i1}} %claiming, 1
  br i1 %claimed, label %work, label %look
work:
  {_field("job", "pool", 1, "ptr")}
  {_field("chunk", "job", 2)}
  call void @take(ptr %job, ptr %next, i64 %chunk)
  store atomic i64 {_IDLE}, ptr %state seq_cst, align 8
  br label %look
wait:
  {pause}
  %spun = add i64 %spins, 1
  %patient = icmp ult i64 %spun, {_SPINS}
  br i1 %patient, label %look, label %tired
tired:
  %resting = cmpxchg ptr %state, i64 {_IDLE}, i64 {_ASLEEP} seq_cst seq_cst
  %rests = extractvalue {{i64, i1}} %resting, 1
  br i1 %rests, label %sleep, label %look
sleep:
  call i32 {_address_of("PyThread_acquire_lock")}(ptr %lock, i32 1)
  br label %look
}}

; Each thread of an OpenMP team comes here. As many as the job wants take a ticket, and work.
define internal void @member(ptr %shared) {{
  {_field("job", "shared", 0, "ptr")}
  {_field("chunk", "job", 2)}
  {_field("workers", "job", 3)}
  %tickets = getelementptr i64, ptr %shared, i64 1
  %next = getelementptr i64, ptr %shared, i64 {_LINE}
  %ticket = atomicrmw add ptr %tickets, i64 1 monotonic
  %wanted = icmp ule i64 %ticket, %workers
  br i1 %wanted, label %work, label %done
work:
  call void @take(ptr %job, ptr %next, i64 %chunk)
  br label %done
done:
  ret void
}}

define void @run_in_team(ptr %job) {{
  %shared = alloca [{2 * _LINE} x i64]
  store [{2 * _LINE} x i64] zeroinitializer, ptr %shared
  store ptr %job, ptr %shared
  {_field("start_team", "job", 4, "ptr")}
  call void %start_team(ptr @member, ptr %shared, i32 0, i32 0)
  ret void
}}

define void @run(ptr %job) {{
start:
  %own = alloca i64
  {_field("items", "job", 1)}
  {_field("chunk", "job", 2)}
  {_field("workers", "job", 3)}
  {_field("pool", "job", 4, "ptr")}
  %wanted = icmp ne i64 %workers, 0
  br i1 %wanted, label %enter, label %alone
enter:
  %busy = atomicrmw xchg ptr %pool, i64 1 seq_cst
  %free = icmp eq i64 %busy, 0
  br i1 %free, label %publish, label %alone
alone:
  store i64 0, ptr %own
  call void @take(ptr %job, ptr %own, i64 %items)
  ret void
publish:
  %current = getelementptr i64, ptr %pool, i64 1
  store ptr %job, ptr %current
  %next = getelementptr i64, ptr %pool, i64 {_LINE}
  store i64 0, ptr %next
  br label %ask
ask:
  %asking = phi i64 [1, %publish], [%following, %asked]
  %state = getelementptr [{_LINE} x i64], ptr %next, i64 %asking
  %before = atomicrmw xchg ptr %state, i64 {_ASKED} seq_cst
  %sleeps = icmp eq i64 %before, {_ASLEEP}
  br i1 %sleeps, label %wake, label %asked
wake:
  {_field("lock", "state", 1, "ptr")}
  call void {_address_of("PyThread_release_lock")}(ptr %lock)
  br label %asked
asked:
  %following = add i64 %asking, 1
  %others = icmp ule i64 %following, %workers
  br i1 %others, label %ask, label %share
share:
  call void @take(ptr %job, ptr %next, i64 %chunk)
  br label %collect
collect:
  %collecting = phi i64 [%workers, %share], [%collecting, %wait], [%previous, %collected]
  %theirs = getelementptr [{_LINE} x i64], ptr %next, i64 %collecting
  %cancelling = cmpxchg ptr %theirs, i64 {_ASKED}, i64 {_IDLE} seq_cst seq_cst
  %found = extractvalue {{i64, i1}} %cancelling, 0
  %running = icmp eq i64 %found, {_RUNNING}
  br i1 %running, label %wait, label %collected
wait:
  {pause}
  br label %collect
collected:
  %previous = sub i64 %collecting, 1
  %remain = icmp ne i64 %previous, 0
  br i1 %remain, label %collect, label %leave
leave:
  store atomic i64 0, ptr %pool seq_cst, align 8
  ret void
}}
"""


class Pool:
    def __init__(self, processor: Processor) -> None:
        names = ["run", "run_in_team", "worker"]
        run, run_in_team, self._worker = Compiler(processor).addresses(source(processor), names)
        self.run_in_team: Callable[[bytes], None] = ctypes.CFUNCTYPE(None, ctypes.c_char_p)(run_in_team)
        self.run: Callable[[bytes], None] = ctypes.CFUNCTYPE(None, ctypes.c_char_p)(run)
        # Never freed, since workers outlive the interpreter's objects.
        allocate = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t)(
            ("PyMem_RawCalloc", ctypes.pythonapi)
        )
        self.address: int = allocate(_LINE * (MOST_THREADS + 2), 8)
        self._fields = (ctypes.c_uint64 * (_LINE * (MOST_THREADS + 2))).from_address(self.address)
        self._started = 0
        self._most_workers = MOST_THREADS
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._forget_workers)

    def _forget_workers(self) -> None:
        ctypes.memset(self.address, 0, 8 * _LINE * (self._started + 2))
        self._started = 0

    def workers(self, wanted: int) -> int:
        """How many workers there are, up to `wanted`, after starting those that are missing."""
        if self._started < min(wanted, self._most_workers):
            with tracing_lock:
                self._most_workers = min(self._most_workers, affordable_threads(MOST_THREADS))
                while self._started < min(wanted, self._most_workers) and self._start_worker():
                    self._started += 1
        return min(wanted, self._started)

    def _start_worker(self) -> bool:
        pointer, api = ctypes.c_void_p, ctypes.pythonapi
        lock = ctypes.PYFUNCTYPE(pointer)(("PyThread_allocate_lock", api))()
        ctypes.PYFUNCTYPE(ctypes.c_int, pointer, ctypes.c_int)(("PyThread_acquire_lock", api))(lock, 1)
        state = _LINE * (self._started + 2)
        self._fields[state + 1], self._fields[state + 2] = lock, self.address
        start = ctypes.PYFUNCTYPE(ctypes.c_long, pointer, pointer)(("PyThread_start_new_thread", api))
        return bool(start(self._worker, self.address + 8 * state) != -1)
