"""The typed results. scripts/python_types.py writes this file from schema.json, so change that instead."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from headroom._result import Result

Verdict = Literal["fits", "tight", "gpu-oom", "host-oom", "invalid", "unknown"]
Stack = Literal["native", "hf", "torch", "megatron"]
Phase = Literal["load", "forward", "backward", "optimizer", "eval", "save"]
Severity = Literal["error", "warning"]


@dataclass(frozen=True, kw_only=True)
class Answer(Result):
    """What `fit` and `plan` answer. Sizes are bytes on the fullest GPU or node."""

    schema: int
    stack: Stack
    verdict: Verdict
    verdict_as_modelled: Verdict
    phase: Phase
    model: Model
    cluster: Cluster
    strategy: Strategy
    gpu: Gpu
    host: Host
    speed: Speed
    not_modelled: list[Unmodelled]
    findings: list[Finding]
    changes: list[Change]
    alternatives: list[Change]
    packages: list[str]
    assumptions: list[str]
    faster_but_too_large: Change | None = None
    max: Largest | None = None
    compare: Answer | None = None


@dataclass(frozen=True, kw_only=True)
class Check(Result):
    """What `check` answers. The figures are missing where the files tell too little to simulate the job."""

    schema: int
    stack: Stack
    verdict: Verdict
    framework: str
    edits: dict[str, str]
    sources: list[Source]
    not_modelled: list[Unmodelled]
    findings: list[Finding]
    assumptions: list[str]
    verdict_as_modelled: Verdict | None = None
    phase: Phase | None = None
    model: Model | None = None
    cluster: Cluster | None = None
    strategy: Strategy | None = None
    gpu: Gpu | None = None
    host: Host | None = None
    speed: Speed | None = None
    changes: list[Change] | None = None
    alternatives: list[Change] | None = None
    packages: list[str] | None = None
    faster_but_too_large: Change | None = None
    log: dict[str, str] | None = None
    fix: Fix | None = None
    explanation: list[str] | None = None
    needs: list[str] | None = None
    floor: Floor | None = None


@dataclass(frozen=True, kw_only=True)
class Report(Result):
    """What `report` answers. An answer names cells by their index."""

    schema: int
    title: str
    currency: str | None
    deadline_days: float | None
    budget: float | None
    answers: list[ReportAnswer]
    servers: list[Server]
    assumptions: list[str]
    cells: list[Cell]


@dataclass(frozen=True, kw_only=True)
class Run(Result):
    """What `train` did. A resumed run that had no update left to make has only the first four fields."""

    schema: int
    stack: Stack
    steps: int
    finished: bool
    skipped_updates: int | None = None
    evaluation: Evaluation | None = None
    data: DataCounts | None = None
    changed_on_resume: list[str] | None = None
    cluster: Cluster | None = None
    strategy: Strategy | None = None
    predicted: Peaks | None = None
    measured: Peaks | None = None
    ranks: list[Rank] | None = None


@dataclass(frozen=True, kw_only=True)
class Model(Result):
    """The model that was planned for."""

    name: str
    family: str
    layers: int
    parameters: int
    trainable_parameters: int
    approximate: bool
    traced: bool


@dataclass(frozen=True, kw_only=True)
class Cluster(Result):
    """The hardware that was planned for."""

    device: str
    gpu: str
    gpus: int
    nodes: int
    gpu_memory_bytes: int
    host_ram_bytes: int | None
    link: str
    network: str
    drive_bytes: int | None = None
    drive_bytes_per_second: int | None = None


@dataclass(frozen=True, kw_only=True)
class Strategy(Result):
    """How the job runs, as plan.json has it."""

    seq_len: int
    global_batch: int
    micro_batch: int
    grad_accum: int
    objective: str
    tuning: str
    optimizer: str
    precision: str
    sharding: str
    shard_group: int
    tp: int
    pp: int
    offload: list[str]
    offloaded_layers: dict[str, int]
    checkpointing: int
    attention: str
    loss: str
    loss_chunk_tokens: int
    prefetch_depth: int
    clips: bool
    packing: bool
    stage_layers: list[int] | None = None
    kernels: list[str] | None = None
    tile_tokens: int | None = None
    drive_layers: int | None = None
    bf16_host_gradients: bool | None = None
    deterministic: bool | None = None
    selective_checkpointing: bool | None = None
    lora_rank: int | None = None
    lora_alpha: float | None = None
    lora_dropout: float | None = None
    lora_targets: list[str] | None = None
    modules_to_save: list[str] | None = None
    set: list[str] | None = None


@dataclass(frozen=True, kw_only=True)
class Gpu(Result):
    """The memory of the fullest GPU."""

    capacity_bytes: int
    peak_allocated_bytes: int
    peak_reserved_bytes: int
    peak_used_bytes: int
    workspace_bytes: int
    allocator_retries: int
    saved_for_backward_bytes: int
    by_kind: dict[str, int]
    by_phase: dict[str, int]
    stages: list[Stage] | None = None


@dataclass(frozen=True, kw_only=True)
class Stage(Result):
    """The memory of one stage of a pipeline."""

    layers: int
    peak_allocated_bytes: int
    peak_reserved_bytes: int
    peak_used_bytes: int
    workspace_bytes: int
    allocator_retries: int
    saved_for_backward_bytes: int
    by_kind: dict[str, int]
    by_phase: dict[str, int]


@dataclass(frozen=True, kw_only=True)
class Host(Result):
    """The RAM of the fullest node."""

    capacity_bytes: int | None
    peak_bytes: int
    by_kind: dict[str, int]
    by_phase: dict[str, int]
    drive_bytes: int | None = None


@dataclass(frozen=True, kw_only=True)
class Speed(Result):
    """The predicted speed."""

    step_seconds: float
    tokens_per_second_per_gpu: float
    mfu: float
    waits_on: dict[str, float]
    updates: int | None = None
    job_seconds: float | None = None


@dataclass(frozen=True, kw_only=True)
class Unmodelled(Result):
    """Something in the job that is not modelled, and may change its memory."""

    name: str
    message: str
    may_save_memory: bool
    file: str | None = None
    line: int | None = None


@dataclass(frozen=True, kw_only=True)
class Finding(Result):
    """A fault of the job, with what it costs and its fix."""

    code: str
    severity: Severity
    message: str
    fix: str
    gpu_bytes: int
    host_bytes: int
    step_seconds: float
    file: str | None = None
    line: int | None = None


@dataclass(frozen=True, kw_only=True)
class Change(Result):
    """Flags to add to the job, and what they would lead to."""

    flags: str
    verdict: Verdict
    gpu_peak_used_bytes: int
    host_peak_bytes: int
    step_seconds: float
    changes_the_result: bool
    packages: list[str]


@dataclass(frozen=True, kw_only=True)
class Largest(Result):
    """The largest batch or length that fits."""

    of: str
    value: int
    at_limit: bool


@dataclass(frozen=True, kw_only=True)
class Source(Result):
    """A setting, with the place that gave it or with whose default it is."""

    flag: str
    value: str
    file: str | None = None
    line: int | None = None
    default: str | None = None


@dataclass(frozen=True, kw_only=True)
class Fix(Result):
    """The corrected copies of the files, or the reason why there are none."""

    written: bool
    folder: str | None = None
    diff: str | None = None
    after: Check | None = None
    reason: str | None = None


@dataclass(frozen=True, kw_only=True)
class Floor(Result):
    """The least memory that a model of this many parameters needs."""

    parameters: int
    gpu_bytes: int
    host_bytes: int


@dataclass(frozen=True, kw_only=True)
class ReportAnswer(Result):
    """The hardware to choose for one model, length, tuning and stack."""

    model: str
    seq_len: int
    tuning: str
    stack: Stack
    tokens: int
    fewest_gpus: dict[str, int | None]
    cheapest: Pick
    fastest: Pick
    servers: list[Payback]


@dataclass(frozen=True, kw_only=True)
class Pick(Result):
    """The best cell, the best one that is safely within the limits, and the nearest miss."""

    cell: int | None
    safe_cell: int | None
    nearest_cell: int | None


@dataclass(frozen=True, kw_only=True)
class Payback(Result):
    """How many runs pay for a server, against renting."""

    cell: int | None
    rented_cell: int | None
    break_even_runs: float | None
    runs_in_lifetime: float | None


@dataclass(frozen=True, kw_only=True)
class Server(Result):
    """A server that is owned or on offer."""

    name: str
    gpu: str
    gpus: int
    owned: bool
    price: float | None
    kilowatts: float | None
    lifetime_days: float | None
    utilisation: float
    cost_per_hour: float | None
    rent_per_hour: float | None
    break_even_hours: float | None
    break_even_days: float | None
    break_even_utilisation: float | None


@dataclass(frozen=True, kw_only=True)
class Cell(Result):
    """One task on one machine."""

    model: str
    seq_len: int
    tuning: str
    stack: Stack
    tokens: int
    gpu: str
    gpus: int
    server: str | None
    verdict: str
    gpu_peak_bytes: int | None
    gpu_spare_bytes: int | None
    host_peak_bytes: int | None
    host_spare_bytes: int | None
    choices: str | None
    tokens_per_second: float | None
    tokens_per_second_low: float | None
    tokens_per_second_high: float | None
    days: float | None
    days_low: float | None
    days_high: float | None
    gpu_hours: float | None
    gpu_hours_low: float | None
    gpu_hours_high: float | None
    cost: float | None
    cost_low: float | None
    cost_high: float | None
    cost_per_hour: float | None
    checkpoint_bytes: int | None
    card_is_measured: bool
    speed_is_measured: bool | None
    packages: str | None
    problem: str | None
    command: str
    plan: CellPlan | None


@dataclass(frozen=True, kw_only=True)
class CellPlan(Result):
    """A cell's plan, without advice."""

    schema: int
    stack: Stack
    verdict: Verdict
    verdict_as_modelled: Verdict
    phase: Phase
    model: Model
    cluster: Cluster
    strategy: Strategy
    gpu: Gpu
    host: Host
    speed: Speed
    not_modelled: list[Unmodelled]
    packages: list[str]


@dataclass(frozen=True, kw_only=True)
class Evaluation(Result):
    """The losses on held-out data."""

    first_loss: float | None
    last_loss: float | None
    best_loss: float | None
    best_step: int
    best_checkpoint: str | None


@dataclass(frozen=True, kw_only=True)
class DataCounts(Result):
    """What became of the records for training, and of those held out."""

    train: dict[str, int]
    eval: dict[str, int] | None


@dataclass(frozen=True, kw_only=True)
class Peaks(Result):
    """Memory and time, predicted or measured. What a device cannot measure is missing."""

    gpu_peak_bytes: int
    gpu_by_phase: dict[str, int]
    gpu_reserved_bytes: int | None = None
    gpu_overhead_bytes: int | None = None
    gpu_workspace_bytes: int | None = None
    gpu_by_phase_without_workspace: dict[str, int] | None = None
    host_peak_bytes: int | None = None
    host_growth_bytes: int | None = None
    step_seconds: float | None = None
    load_seconds: float | None = None


@dataclass(frozen=True, kw_only=True)
class Rank(Result):
    """One rank of a run with tensor or pipeline parallelism."""

    rank: int
    stage: int
    predicted: Peaks
    measured: Peaks
