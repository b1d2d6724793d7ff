"""DomainBed's command line, and its data sets. The reference is what its `hparams_registry.py` gave at b93c22a."""

import collections
import json
import shlex

import pytest

from con2em_jax import UserError, load_config
from con2em_jax.cli import flags
from con2em_jax.config.defaults import flatten
from con2em_jax.data.sources.catalog import BENCHMARKS
from con2em_jax.data.sources.locate import find_collection
from con2em_jax.domainbed.names import Renamed, meanings
from con2em_jax.domainbed.translation import translate
from con2em_jax.storage import records
from con2em_jax.storage.checkpoints import Checkpoints
from tests import toys
from tests.fitting import con2em
from tests.trees import touch


def config_of(line):
    return flatten(load_config(*translate(flags.parse(["domainbed", *shlex.split(line)])[0])))


def test_defaults_and_draws_are_domainbeds_and_it_takes_all_their_hyperparameters_back():
    for case, hparams in toys.reference("domainbed_hparams").items():
        algorithm, dataset, draw, trial = case.split()
        hparams |= (fixed := {"Transfer": {"gda": False}, "ADRMX": {"freeze_bn": True}}.get(algorithm, {}))
        line = f"--algorithm {algorithm} --dataset {dataset}"
        drawn = config_of(f"{line} --hparams_seed {draw} --trial_seed {trial} --hparams '{json.dumps(fixed)}'")
        for name, meaning in meanings(drawn["method.name"], {}).items():
            if isinstance(meaning, Renamed) and (name, dataset) != ("resnet_dropout", "RotatedMNIST"):
                assert drawn[meaning.key] == pytest.approx(meaning.convert(hparams[name]), rel=1e-12), (case, name)
        given = config_of(f"{line} --hparams '{json.dumps(hparams)}'")
        assert given | {"draw": int(draw), "trial": int(trial)} == drawn, case


@pytest.mark.parametrize(
    ("hparams", "expected"),
    [
        ("{}", ("resnet50", "timm/resnet50.ram_in1k", "live", True)),
        ('{"resnet18": true}', ("resnet50", "timm/resnet50.ram_in1k", "live", True)),
        ('{"resnet50_augmix": false, "freeze_bn": true}', ("resnet50", "timm/resnet50.tv_in1k", "frozen", True)),
        (
            '{"resnet50_augmix": 0, "resnet18": 1, "data_augmentation": 0}',
            ("resnet18", "timm/resnet18.tv_in1k", "live", False),
        ),
    ],
)
def test_the_network_is_the_one_that_domainbed_builds(hparams, expected):
    config = config_of(f"--dataset OfficeHome --test_envs 3 0 --hparams '{hparams}'")
    assert (
        tuple(config[key] for key in ("model.backbone", "model.weights", "model.batch_norm", "data.flip")) == expected
    )
    assert (config["data.test_domains"], config["train.steps"]) == ("Art,Real World", 5001)


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("--task domain_adaptation", "--task"),
        ("--uda_holdout_fraction 0.5", "--uda_holdout_fraction"),
        ("--save_model_every_checkpoint", "--save_model_every_checkpoint"),
        ("--dataset WILDSFMoW", "--config=fmow"),
        ("--dataset pacs", "PACS"),
        ("--algorithm Coral", "CORAL"),
        ("--algorithm Transfer --hparams_seed 1", "gda"),
        ("--algorithm ADRMX --dataset PACS", "freeze_bn"),
        ("--dataset PACS --test_envs 4", r"3 \(sketch\)"),
        ("--hparams lr=1", "JSON"),
        ("""--hparams '{"vit": true}'""", "vit can only be false"),
        ("""--hparams '{"lr": "high"}'""", "lr must be a number"),
        ("""--hparams '{"irm_lambda": 1}'""", "irm_lambda"),
        ("""--algorithm URM --hparams '{"urm_generator_output": "sigmoid"}'""", "urm_generator_output"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(line, named):
    with pytest.raises(UserError, match=named):
        config_of(line)


def test_a_run_leaves_domainbeds_records_and_the_printed_command_is_that_run(tmp_path):
    toys.write_sites(tmp_path / "data/sviro", list(BENCHMARKS["sviro"].domains), per_class=2)
    toy = toys.PLAIN | {"model.weights": "none", "data.image_size": 8}
    line = f"""--dataset SVIRO --algorithm CORAL --data_dir {tmp_path}/data --output_dir {tmp_path}/out --steps 2
        --test_envs 0 1 2 3 4 5 6 7 --trial_seed 1 --hparams '{{"mmd_gamma": 3, "batch_size": 2}}' --skip_model_save"""
    printed = con2em("domainbed", *shlex.split(line), *(f"--config.{key}={value}" for key, value in toy.items()))
    (record,) = records.read(tmp_path / "out")
    assert {"dataset": "SVIRO", "algorithm": "CORAL", "trial_seed": 1}.items() <= record["args"].items()
    assert {"env7_in_acc", "env9_out_acc"} <= record.keys() and record["hparams"]["gamma"] == 3
    assert (tmp_path / "out/done").exists() and not Checkpoints(tmp_path / "out").steps()
    assert "is finished" in con2em(*shlex.split(printed[0].splitlines()[0])[1:])[1]


def test_spawrious_pairs_breeds_and_backgrounds_as_domainbed_does(tmp_path, monkeypatch):
    monkeypatch.setattr("con2em_jax.data.sources.spawrious._OF_BREED", 8)
    places = "{0,1}/{beach,desert,dirt,jungle,mountain,snow}/{bulldog,corgi,dachshund,labrador}"
    touch(tmp_path / "spawrious224", [places + "/{1,2,3,4,5,6,7,8,9}.png"])

    def corgis(name):
        examples = find_collection(name, str(tmp_path)).examples()
        assert len({example.path for example in examples}) == len(examples)
        return collections.Counter(f"{e.site} {e.path.partition('/corgi')[0]}" for e in examples if e.label == "corgi")

    assert corgis("spawrious_o2o_easy") == {
        **{"Test 0/jungle": 9, "Test 1/jungle": 9},
        **{"SC_group_1 0/snow": 7, "SC_group_1 0/beach": 1, "SC_group_2 1/snow": 6, "SC_group_2 1/beach": 2},
    }
    assert corgis("spawrious_m2m_hard") == {
        **{"Test 0/jungle": 9, "Test 0/dirt": 9},
        **{"SC_group_1 0/beach": 8, "SC_group_2 0/snow": 8},
    }
    with pytest.raises(UserError, match="holds spawrious224"):
        find_collection("spawrious_o2o_hard", str(tmp_path / "spawrious224/0"))
