"""A conversion, from top to bottom."""

import copy
import functools
import logging
import time
from contextlib import nullcontext

import torch

from ..checkpoint.loader import mark_converted
from ..data.calibration import asking_for_data
from ..errors import UnsuitableData, UserError
from ..kernels import cpu
from ..kernels.cpu.library import remedy
from ..models.health import require_finite
from ..models.quantized import require_float_weights
from ..models.source import require_no_adapter, require_unconverted
from ..recipes.recipe import Recipe
from ..report.schema import Report
from ..surgery.insertion import insert, inserted
from ..surgery.plan import Plan
from ..surgery.sites import Sites, plan_insertions
from ..surgery.swap import swap, swapped
from ..surgery.ties import release_ties
from .allocate import allocate
from .calibrate import calibrate
from .fit import Fitted, fit
from .job import Job, Setup, start_job
from .measure import measure, metric_of
from .planning import plan_conversion
from .reporting import NO_DATA, add_results, data_warnings, report_insertions, report_layers
from .search import Limit, quality_at
from .trials import run_trials

logger = logging.getLogger(__name__)


def convert_model(setup: Setup, recipe: Recipe, limit: Limit | None) -> Report | None:
    """Convert in place. In all processes but the main one the report is None, and the model stays as it is."""
    start, model = time.monotonic(), setup.model
    require_unconverted(model.config)
    require_no_adapter(model)
    require_float_weights(model)
    if recipe.quantizes and not cpu.instruction_set():
        raise UserError(f"Quantizing needs the compiled kernels. {remedy()}")
    if any(parameter.is_meta for parameter in model.parameters()):
        raise UserError("Some of the model's weights are offloaded. `structsurgeon convert --stream` needs no room.")
    require_finite(model, f"The original, in {model.dtype},")
    with torch.inference_mode(False), torch.random.fork_rng():
        # A tokenizer keeps the truncation of its last call, and would be saved with it.
        own = setup._replace(processor=copy.deepcopy(setup.processor))
        report = setup.cache.remaking_what_is_lost(functools.partial(_run, own, recipe, limit))
    if report is not None:
        report["seconds"] = round(time.monotonic() - start, 1)
        mark_converted(model, report, setup.processor)
    return report


def _run(setup: Setup, recipe: Recipe, limit: Limit | None) -> Report | None:
    torch.manual_seed(recipe.seed)
    largest = limit.largest(recipe) if limit and not recipe.insert else recipe
    model, runtime = setup.model, setup.runtime
    plan = plan_insertions(model, recipe) if recipe.insert else plan_conversion(model, largest, runtime)
    with nullcontext() if any(setup.corpora) else asking_for_data(model, UnsuitableData):
        job = start_job(setup, recipe, for_a_limit=bool(limit))
        return _replace(job, plan, limit) if isinstance(plan, Plan) else _insert(job, plan, recipe)


def _replace(job: Job, plan: Plan, limit: Limit | None) -> Report | None:
    if limit:
        limit.require_metric(metric_of(job))
    if job.data.fitting is None:
        logger.warning(NO_DATA)
    statistics = calibrate(job, plan)
    if found := limit and limit.search(functools.partial(quality_at, job, plan, statistics, limit)):
        recipe = plan.recipe.overridden(keep=found.get("keep"), bits=found.get("bits"))
        plan = plan_conversion(job.model, recipe, plan.runtime)
    budgets = allocate(job, plan, statistics, run_trials(job, plan, statistics))
    fitted = fit(job, plan, statistics, budgets)
    if not job.cache.is_main_process:
        return None
    modules = fitted.replacements(plan)
    timed = plan.recipe.runtime is None  # Our kernels' times say nothing of another runtime's.
    measured = measure(job, modules, functools.partial(swapped, job.model, modules), plan.runtime, timed=timed)
    report = report_layers(job.model, plan, fitted.layers)
    report = add_results(report, job, fitted, measured, data_warnings(plan, job.data, statistics))
    if found:
        report["search"] = found
    swap(job.model, modules)
    release_ties(job.model)
    return report


def _insert(job: Job, sites: Sites, recipe: Recipe) -> Report | None:
    if not job.cache.is_main_process:
        return None
    measured = measure(job, sites.insertions, functools.partial(inserted, job.model, sites.insertions))
    report = add_results(report_insertions(job.model, sites, recipe), job, Fitted({}, {}, None, {}), measured)
    insert(job.model, sites.insertions)
    return report
