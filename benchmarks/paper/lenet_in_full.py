"""The paper's Table 1 for Adam and AdaBlock: the full LeNet-5 for 100 epochs, at the paper's settings, untuned."""

import dataclasses

from benchmarks.harness import cli, report
from benchmarks.harness.study import SEEDS, Study
from benchmarks.harness.training import Setting
from benchmarks.paper.experiments import lenet_mnist
from benchmarks.tasks.fast_lenet import FastLeNet

PUBLISHED_SPREAD = {"Adam": 0.13, "AdaBlock-10": 0.10}


def main() -> None:
    """Runs what is not yet recorded."""
    parser = cli.parser(__doc__, PUBLISHED_SPREAD)
    parser.add_argument("--steps", type=int, help="in place of 100 epochs")
    args = parser.parse_args()
    with cli.plain_data_errors():
        experiment = lenet_mnist(args.data, small=False)
    task = dataclasses.replace(experiment.task, model=FastLeNet())
    contenders = {name: experiment.contenders[name] for name in args.only}
    study = Study(args.results / "runs" / "lenet-in-full.jsonl", task, contenders, experiment.shape)
    steps = args.steps or experiment.epochs * task.epoch
    rows = []
    for name, contender in contenders.items():
        record = study.run(name, Setting(contender.rate, contender.knobs[0], steps, SEEDS[0]))
        rows.append(
            {
                "optimizer": name,
                "training loss, last 5 epochs": f"{record['training'][-1]:.1e}",
                "test loss": f"{record['test']['loss']:.3f}",
                "test accuracy": f"{record['test']['accuracy']:.2f}",
                "in the paper": f"{experiment.published[name]:.2f} ± {PUBLISHED_SPREAD[name]:.2f}",
            }
        )
    report.save(args.results / "lenet-in-full.json", {"lenet-in-full": rows})


if __name__ == "__main__":
    main()
