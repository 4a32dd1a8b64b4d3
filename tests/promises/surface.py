"""What is public today, as lines of `NAME: DETAILS`, and whether they keep what earlier lines promised."""

import ast
import inspect
from pathlib import Path

import expt
from expt._base.trees import dotted_keys
from expt.cli.main import COMMANDS, parser_of
from expt.runs.identity import RunSpec
from tests.configs import OPTIONS, composed, config_of_option

SURFACE, RUN_IDS = (Path(__file__).with_name(name) for name in ("surface.txt", "run_ids.txt"))
# Users are handed these, or imitate them, but never make one.
NOT_CONSTRUCTED = (
    "Evaluation Interrupted Metric Monitor Prediction Result Run Schedule Stateful Task Timeline WeightsReport"
)
# The public members of classes, beside a network's `forward`.
MEMBERS = {
    "Callback": "on_start on_step on_evaluation on_end",
    "Engine": "fit",
    "Evaluation": "metrics splits folder",
    "FileReader": "__call__ from_array write_prediction suffixes prediction_suffix",
    "Metric": "sums score higher_is_better",
    "Monitor": "name higher_is_better improves",
    "Points": "of with_features for_each_point as_output",
    "Prediction": "class_name score scores output labels points chosen",
    "Predictor": "__call__ embed points model class_names",
    "Result": "folder step best_step metrics monitor",
    "Run": "step epoch model task data optimizers config device folder monitor timeline log log_image log_histogram "
    "log_text collect stop",
    "Schedule": "__call__",
    "Splits": "datasets num_classes class_names sampler batch_sampler settings file_reader preprocessing_arguments "
    "location_argument arguments_outside_id draws_splits",
    "Stateful": "state_dict load_state_dict",
    "Task": "__call__",
    "Voxels": "coarser pool",
    "Timeline": "samples batch_size total_steps steps_per_epoch epochs epoch_of ramp",
    "WeightsReport": "share loaded renamed missing unexpected mismatched converted epoch "
    "loaded_parameters total_parameters",
}


def exports(module=expt):
    for name in module.__all__:
        found = getattr(module, name)
        yield from exports(found) if inspect.ismodule(found) else [(f"{module.__name__}.{name}", found)]


def _signature(function):
    """Without annotations, and with `...` for a default that is no literal."""

    def plain(parameter):
        try:
            default = (
                parameter.empty if parameter.default is parameter.empty else ast.literal_eval(repr(parameter.default))
            )
        except (ValueError, SyntaxError):
            default = ...
        return parameter.replace(annotation=parameter.empty, default=default)

    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([plain(each) for each in parameters])).replace("Ellipsis", "...")


def _python():
    for name, found in exports():
        is_called = found.__name__ not in NOT_CONSTRUCTED.split()
        yield name, _signature(found) if is_called and not _is_error(found) else ""
        if not inspect.isclass(found):
            continue
        inits = (vars(base).get("__init__") for base in found.__mro__)
        assigned = (name for init in inits for name in getattr(getattr(init, "__code__", 0), "co_names", ()))
        attributes = *inspect.get_annotations(found), *assigned
        for member in ["forward", *MEMBERS.get(found.__name__, "").split()]:
            if inspect.isfunction(method := getattr(found, member, None)):
                if method.__module__.startswith("expt."):
                    yield f"{name}.{member}", _signature(method)
            elif member in (*attributes, *vars(found)):
                yield f"{name}.{member}", ""


def _is_error(found):
    return inspect.isclass(found) and issubclass(found, Exception)


def _commands():
    for command in COMMANDS:
        words = []
        for action in parser_of(command)._actions if command != "run" else ():  # the flags of run are Hydra's
            for flag in action.option_strings or [action.metavar]:
                words += [f"{flag}={choice}" for choice in action.choices or ()] or [flag]
        yield f"expt {command}", " ".join(words)


def _keys(node):
    return " ".join(key for key in dotted_keys(node) if not key.endswith("_target_"))


def _configs():
    root = composed()
    yield "config", " ".join(root)
    yield from ((f"config {section}", _keys(root[section])) for section in ("engine", "sweep"))
    yield "config data", "folds fold group_by"
    for option in OPTIONS:
        node = config_of_option(option)
        for name in option.partition("=")[0].split("/"):
            node = node.get(name, {})
        yield f"config {option}", _keys(node)


def surface():
    return dict([*_python(), *_commands(), *_configs()])


def run_ids():
    options = (option for option in OPTIONS if not option.startswith("hydra/"))
    return {option: RunSpec(config_of_option(option), outside_id=("data.root",)).id for option in options}


def _takes_the_same_calls(old, new):
    old, new = (inspect.signature(eval(f"lambda {text[1:-1]}: 0")).parameters for text in (old, new))
    places = [[name for name, each in side.items() if each.kind < each.VAR_POSITIONAL] for side in (old, new)]
    return (
        places[1][: len(places[0])] == places[0]
        and all(name in new and each.default in (each.empty, new[name].default) for name, each in old.items())
        and all(new[name].kind in (each.kind, each.POSITIONAL_OR_KEYWORD) for name, each in old.items())
        and all(each.default is not each.empty or str(each)[0] == "*" for name, each in new.items() if name not in old)
    )


def keeps(old, new):
    """Of two signatures, or two lists of words. `new` is None if the name is gone."""
    if new is None or old.startswith("(") != new.startswith("("):
        return False
    return _takes_the_same_calls(old, new) if old.startswith("(") else set(old.split()) <= set(new.split())


def read(path):
    return {
        name: details.strip() for name, _, details in (line.partition(":") for line in path.read_text().splitlines())
    }


def broken(stored, today):
    return {name: today.get(name) for name, details in stored.items() if not keeps(details, today.get(name))}
