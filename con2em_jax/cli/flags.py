"""Every command's flags. A command's `handler` names the module and the function that carry it out."""

import argparse
import itertools
from typing import Any

import con2em_jax
from con2em_jax.base.errors import UserError, unknown_name
from con2em_jax.data.sources.catalog import BENCHMARKS

OVERRIDE = "--config."


def parse(arguments: list[str]) -> tuple[argparse.Namespace, dict[str, str]]:
    """Returns the options, and the settings given as `--config.KEY` or by a flag that stands for one."""
    arguments, overrides = _take_overrides(arguments)
    options = _parser(arguments).parse_args(arguments)
    for flag in ("layout", "columns"):
        if (value := getattr(options, flag, None)) is not None:
            overrides[f"data.{flag}"] = value
    return options, overrides


def _take_overrides(arguments: list[str]) -> tuple[list[str], dict[str, str]]:
    """Separates `--config.KEY=VALUE` and `--config.KEY VALUE` from the other arguments."""
    rest, overrides = [], {}
    queue = iter(arguments)
    for argument in queue:
        if not argument.startswith(OVERRIDE):
            rest.append(argument)
            continue
        key, equals, value = argument.removeprefix(OVERRIDE).partition("=")
        if not equals and (value := next(queue, "--")).startswith("--"):
            raise UserError(f"{argument} needs a value: {argument}=VALUE.")
        overrides[key] = value
    return rest, overrides


def _parser(arguments: list[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="con2em", description="Train image classifiers for domains they never saw.")
    parser.add_argument("--version", action="version", version=con2em_jax.__version__)
    commands = parser.add_subparsers(dest="command", required=True, parser_class=_Command)
    for add in (
        _add_fit,
        _add_adapt,
        _add_predict,
        _add_export,
        _add_train,
        _add_eval,
        _add_data,
        _add_cache,
        _add_sweep,
        _add_combine,
        _add_report,
        _add_check_method,
        _add_domainbed,
    ):
        add(commands)
    if arguments and not arguments[0].startswith("-") and arguments[0] not in commands.choices:
        raise unknown_name("command", arguments[0], commands.choices)
    return parser


def _add_data_flags(command: argparse.ArgumentParser) -> None:
    """Adds the flags of every command that is told where images are."""
    command.add_argument(
        "--layout", metavar="LEVEL/...", help="the folder levels: site, class, group, split, or _ for one to ignore"
    )
    command.add_argument(
        "--columns", metavar="ROLE=COLUMN,...", help="a label file's columns for path, label, site, group and split"
    )


def _add_catch(command: argparse.ArgumentParser) -> None:
    command.add_argument("--catch", metavar="CLASS:RECALL", help="the least share of a costly class to find")


def _add_fit(commands: Any) -> None:
    fit = commands.add_parser(
        "fit",
        help="from photos of several sites, make a model and estimate its accuracy at a new site",
        epilog="Change any setting with --config.KEY=VALUE, such as --config.data.group_pattern='(.+)_[0-9]+'.",
    )
    fit.set_defaults(handler=("fit", "fit"))
    fit.add_argument("images", metavar="FOLDER_OR_MANIFEST", help="as FOLDER/site/class/image, or a label file")
    _add_data_flags(fit)
    fit.add_argument("--workdir", help="where the model and its report are kept (default: runs/fit-NAME)")
    config = fit.add_mutually_exclusive_group()
    config.add_argument("--encoders", metavar="WEIGHTS,...", help="choose among these pretrained encoders")
    config.add_argument(
        "--quick", action="store_true", help="use a small encoder, which is faster and weaker on hard data"
    )
    config.add_argument("--config", metavar="NAME[:METHOD]", help="train by this config")
    fit.add_argument("--finetune", action="store_true", help="also tune a small encoder, and keep it if it is better")
    fit.add_argument("--labels", metavar="FILE", help="corrections of the data's labels, as label.html saves them")
    _add_catch(fit)
    fit.add_argument("--json", action="store_true", help="print the summary as JSON")


def _add_adapt(commands: Any) -> None:
    adapt = commands.add_parser(
        "adapt", help="carry a fit's model to a new site, with a few labels or its class shares"
    )
    adapt.set_defaults(handler=("fit", "adapt"))
    adapt.add_argument("images", metavar="FOLDER_OR_MANIFEST", help="the new site's pictures, to any depth")
    _add_data_flags(adapt)
    adapt.add_argument("--workdir", required=True, help="a fit, its export, or an adapted model")
    adapt.add_argument("--out", metavar="FOLDER", help="where the site's model is kept (default: runs/adapt-NAME)")
    adapt.add_argument("--labels", action="append", metavar="FILE", help="as label.html saves it; may be repeated")
    adapt.add_argument("--shares", metavar="CLASS:SHARE,...", help="how common each class is at the site, or even")
    _add_catch(adapt)
    adapt.add_argument("--count", type=int, metavar="N", help="the pictures to label (default: 20)")
    adapt.add_argument("--error_rate", type=float, metavar="R", help="of answers that go unchecked (default: 0.1)")
    adapt.add_argument("--json", action="store_true", help="print the summary as JSON")


def _add_predict(commands: Any) -> None:
    predict = commands.add_parser("predict", help="classify images, as CSV on standard output")
    predict.set_defaults(handler=("models", "predict"))
    predict.add_argument("images", nargs="+", metavar="FILE_OR_FOLDER", help="or label files that list them")
    _add_data_flags(predict)
    predict.add_argument("--per_group", action="store_true", help="give one answer for each patient or burst")
    predict.add_argument("--workdir", required=True, help="a run, a fit, an adapted model or an export")
    predict.add_argument("--step", type=int, help="the checkpoint (default: the selected one)")
    predict.add_argument("--all_probabilities", action="store_true", help="add a column for each class")
    predict.add_argument("--classes", action="append", metavar="NAME,...", help="choose among these alone")
    predict.add_argument("--threshold", type=float, metavar="P", help="mark answers below this probability for review")
    predict.add_argument("--unknown", action="store_true", help="refuse a model that cannot mark foreign pictures")


def _add_export(commands: Any) -> None:
    export = commands.add_parser("export", help="write a model for timm, transformers, plain JAX or ONNX")
    export.set_defaults(handler=("models", "export"))
    export.add_argument("--workdir", required=True, help="a run, a fit or an adapted model")
    export.add_argument("--out", metavar="FOLDER", help="default: export, in the work directory")
    export.add_argument("--step", type=int, help="the checkpoint (default: the selected one)")
    export.add_argument("--onnx", action="store_true", help="also write model.onnx, and check it in onnxruntime")
    export.add_argument("--int8", action="store_true", help="round a float transformer, to a quarter of the size")
    export.add_argument("--images", metavar="FOLDER", help="real pictures to check on (default: the model's own)")
    export.add_argument("--jax", action="store_true", help="also write model.jax, a function that needs JAX alone")


def _add_train(commands: Any) -> None:
    train = commands.add_parser(
        "train",
        help="train a model, or resume its training",
        epilog="Change any setting with --config.KEY=VALUE, such as --config.data.root=PACS or"
        " --config.train.steps=100. Exit status: 0 done, 2 a mistake, 3 diverged, 130 or 143 stopped by a signal.",
    )
    train.set_defaults(handler=("runs", "train"))
    train.add_argument(
        "--config", default="digits", metavar="NAME[:METHOD]", help="a shipped config or a file, such as pacs:erm"
    )
    train.add_argument("--workdir", help="where the run is kept (default: runs/NAME, or runs/NAME-METHOD)")
    _add_data_flags(train)
    train.add_argument("--json", action="store_true", help="print the summary as JSON")
    train.add_argument("--coordinator", metavar="HOST:PORT", help="for a run on several hosts: where process 0 listens")
    train.add_argument("--num_processes", type=int, metavar="N", help="its processes; 1 ignores Slurm's other tasks")
    train.add_argument("--process_id", type=int, metavar="I", help="this process, from 0")


def _add_eval(commands: Any) -> None:
    evaluate = commands.add_parser(
        "eval",
        help="restore a checkpoint, and report accuracy by domain and class",
        epilog="If the data has moved, add --config.data.root=FOLDER or --config.data.cache_dir=FOLDER."
        " If memory is short, add --config.train.microbatch=N. Change an adapter with --config.adapt.KEY=VALUE.",
    )
    evaluate.set_defaults(handler=("runs", "eval"))
    evaluate.add_argument("--workdir", required=True, help="the run")
    evaluate.add_argument("--step", type=int, help="the checkpoint (default: the selected one)")
    evaluate.add_argument("--data", metavar="FOLDER_OR_MANIFEST", help="score a new labelled site instead")
    evaluate.add_argument("--adapt", metavar="NAME", help="adapt to each domain's pictures, by t3a, tent or a file")
    _add_data_flags(evaluate)
    evaluate.add_argument("--json", action="store_true", help="print JSON")


def _add_data(parent: Any) -> None:
    data = parent.add_parser("data", help="fetch a benchmark, or check images before training on them")
    commands = data.add_subparsers(dest="data command", required=True, parser_class=_Command)
    get = commands.add_parser("get", help="download a benchmark, or import its archives")
    get.set_defaults(handler=("data", "get"))
    get.add_argument("name", help=", ".join(BENCHMARKS))
    get.add_argument("--root", metavar="FOLDER", help="the data folder (default: where runs look, in ~/.cache/con2em)")
    get.add_argument("--archive", nargs="+", action="extend", default=[], metavar="FILE", help="files fetched by hand")

    check = commands.add_parser(
        "check",
        help="count the images, and report unreadable files, duplicates and other hazards",
        epilog="It takes --config.KEY=VALUE as training does, such as --config.data.test_domains=SITE.",
    )
    check.set_defaults(handler=("data", "check"))
    check.add_argument("images", nargs="?", metavar="FOLDER_OR_MANIFEST", help="default: the config's data.root")
    _add_data_flags(check)
    check.add_argument("--config", metavar="NAME", help="a shipped config or a file (default: folder)")
    check.add_argument(
        "--table", metavar="FILE", help="also write what was understood as CSV, to correct and give back"
    )
    check.add_argument("--html", metavar="FILE", help="also write a page with sample pictures")
    check.add_argument("--json", action="store_true", help="print JSON, with every case of each finding")


def _add_cache(commands: Any) -> None:
    cache = commands.add_parser(
        "cache",
        help="show what the cache holds of your pictures, or clear it",
        epilog="For a cache that you moved, add --config.data.cache_dir=FOLDER.",
    )
    cache.set_defaults(handler=("cache", "cache"))
    cache.add_argument("--clear", action="store_true", help="delete all that can be made again without a download")
    cache.add_argument("--json", action="store_true", help="print JSON")


def _add_sweep(commands: Any) -> None:
    sweep = commands.add_parser(
        "sweep",
        help="run many jobs, here or on Slurm; again, only what is missing",
        epilog="--config.KEY=VALUE fixes a setting for all jobs. Exit status 4 means that some jobs failed.",
    )
    sweep.set_defaults(handler=("sweep", "sweep"))
    name = sweep.add_mutually_exclusive_group()
    name.add_argument("sweep", nargs="?", help="a file, or a shipped one such as digits, pacs_cpu, table1 or diwa")
    name.add_argument("--config", help=argparse.SUPPRESS)  # as `train` takes its file
    sweep.add_argument("--workdir", help="where the jobs are kept (default: runs/sweep-NAME)")
    sweep.add_argument(
        "--dry_run", "--dry-run", action="store_true", help="only count the jobs, the disk and the hours"
    )
    sweep.add_argument("--status", action="store_true", help="only show how far the jobs have come")
    _add_data_flags(sweep)
    sweep.add_argument("--json", action="store_true", help="print JSON")
    sweep.add_argument("--jobs", type=int, metavar="N", help="jobs at once (default: one a GPU; on Slurm, no limit)")

    keys = sweep.add_argument_group("to replace the file's keys")
    keys.add_argument("--datasets", metavar="NAME,...")
    keys.add_argument("--methods", metavar="NAME,...")
    keys.add_argument("--targets", action="append", metavar="NAME", help="may be repeated; A,B holds out both at once")
    keys.add_argument("--sources", action="append", metavar="NAME", help="train on it alone; each takes all in turn")
    keys.add_argument("--adapters", metavar="NAME,...", help="adapt each run at test time too: t3a, tent or a file")
    keys.add_argument("--trials", type=int, metavar="N")
    keys.add_argument("--seeds", type=int, metavar="N", help="in each trial, all on its split")
    keys.add_argument("--draws", type=int, metavar="N", help="1 runs only the defaults")
    keys.add_argument("--protocol", help="full, or budget to search in trial 0 and repeat only the winners")
    keys.add_argument("--keep", help="what a finished job keeps: all, model or records")

    slurm = sweep.add_argument_group("on Slurm")
    slurm.add_argument("--slurm", action="store_true", help="submit job arrays, and wait for them")
    slurm.add_argument("--detach", action="store_true", help="don't wait")
    slurm.add_argument("--partition")
    slurm.add_argument("--account")
    slurm.add_argument("--time", help="after which a job saves and is requeued (default: 4:00:00)")
    slurm.add_argument("--gpus", type=int, metavar="N", help="for each job (default: 1)")
    slurm.add_argument("--cpus", type=int, metavar="N", help="for each job (default: 8)")
    slurm.add_argument("--memory", metavar="SIZE", help="for each job, such as 32G")
    slurm.add_argument("--sbatch", action="append", metavar="OPTION=VALUE", help="any other, such as qos=long")


def _add_combine(commands: Any) -> None:
    combine = commands.add_parser(
        "combine",
        help="average the weights of a sweep's runs (DiWA), or their logits; again, only what is missing",
        epilog="It takes the --config.KEY=VALUE that eval does for moved data, short memory and your own code.",
    )
    combine.set_defaults(handler=("combine", "combine"))
    combine.add_argument("folder", help="a sweep's, whose jobs kept their models")
    combine.add_argument("--ways", metavar="NAME,...", help="of diwa, restricted and ensemble (default: all)")
    combine.add_argument("--json", action="store_true", help="print JSON, with every run that was left out")


def _add_report(commands: Any) -> None:
    report = commands.add_parser("report", help="make tables and figures of the runs beneath a folder")
    report.set_defaults(handler=("report", "report"))
    report.add_argument("folder", help="with our runs or DomainBed's")
    report.add_argument("--json", action="store_true", help="print JSON")
    report.add_argument("--out", metavar="FOLDER", help="where the files go (default: FOLDER/report)")
    report.add_argument("--print_only", action="store_true", help="write no files")
    report.add_argument("--baseline", metavar="METHOD", help="the row that differences are taken from (default: ERM)")
    report.add_argument("--paper", action="store_true", help="quote the paper's figures alongside")
    report.add_argument("--show", action="append", metavar="METHOD", help="a row for the confusions and t-SNE")
    report.add_argument("--show_target", metavar="NAME", help="the target for t-SNE (default: the last)")
    report.add_argument("--domainbed", action="store_true", help="also write the records that DomainBed's scripts read")


def _add_check_method(commands: Any) -> None:
    check = commands.add_parser(
        "check-method",
        help="try a method on a toy problem, and say what is wrong with it",
        epilog="Change its settings with --config.method.KEY=VALUE. Exit status 2 means that a check failed.",
    )
    check.set_defaults(handler=("methods", "check"))
    check.add_argument("method", metavar="FILE_OR_NAME", help="a file that defines METHOD, or one of ours")


def _add_domainbed(commands: Any) -> None:
    train = commands.add_parser(
        "domainbed",
        help="train with the flags and the defaults of DomainBed's train script",
        epilog="It prints the `con2em train` that it stands for. --config.KEY=VALUE changes any setting of that.",
    )
    train.set_defaults(handler=("domainbed", "domainbed"))
    train.add_argument("--data_dir", help="DomainBed's data folder (default: where `con2em data get` puts benchmarks)")
    train.add_argument("--dataset", default="RotatedMNIST", help="its name there, such as PACS")
    train.add_argument("--algorithm", default="ERM", help="its name there, one of ours such as Con2EM, or a file")
    train.add_argument("--hparams", metavar="JSON", help="hyperparameters, by DomainBed's names")
    train.add_argument(
        "--hparams_seed", type=int, default=0, metavar="N", help="a draw of its search; 0 is the defaults"
    )
    train.add_argument("--trial_seed", type=int, default=0, metavar="N", help="seeds the split and the search")
    train.add_argument("--seed", type=int, default=0, metavar="N", help="seeds all else")
    train.add_argument("--steps", type=int, metavar="N", help="default: 5001")
    train.add_argument("--checkpoint_freq", type=int, metavar="N", help="the steps between evaluations")
    train.add_argument("--test_envs", type=int, nargs="+", default=[0], metavar="I", help="the targets, by number")
    train.add_argument("--output_dir", default="train_output", help="where the run is kept")
    train.add_argument("--holdout_fraction", type=float, default=0.2, metavar="SHARE", help="of each domain")
    train.add_argument("--skip_model_save", action="store_true", help="drop the weights once the run has ended")
    train.add_argument("--dry_run", action="store_true", help="only print the command that it stands for")
    # These are known so that they can be refused by name.
    train.add_argument("--task", default="domain_generalization", help=argparse.SUPPRESS)
    train.add_argument("--uda_holdout_fraction", type=float, default=0, help=argparse.SUPPRESS)
    train.add_argument("--save_model_every_checkpoint", action="store_true", help=argparse.SUPPRESS)


class _Command(argparse.ArgumentParser):
    """A parser that answers a misspelt flag with the nearest valid one."""

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        flags = [flag for action in self._actions for flag in action.option_strings if flag.startswith("--")]
        before_names = itertools.takewhile(lambda argument: argument != "--", args)
        for flag in (argument.partition("=")[0] for argument in before_names if argument.startswith("--")):
            if flag not in flags and not self._subparsers:
                raise unknown_name("flag", flag, flags, nearest=OVERRIDE + flag[2:] if "." in flag else None)
        return super().parse_known_args(args, namespace)
