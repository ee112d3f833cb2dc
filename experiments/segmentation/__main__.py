"""``python -m experiments.segmentation [--data MANIFEST] [--out DIR]``"""

import logging
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from covidjax.cli import options, runner

logger = logging.getLogger("experiments.segmentation")

PHANTOM_COUNT = 20  # of each modality, in each split of a run without data


def main(
    data: Annotated[
        Path | None, Option(help="A manifest with path, mask, source, modality and split.")
    ] = None,
    out: Annotated[Path, Option(help="The output directory.")] = Path("results/segmentation"),
    train: Annotated[bool, Option(help="With --no-train, score the shipped weights.")] = True,
    test: Annotated[bool, Option(help="Also score the test rows.")] = False,
    seed: options.Seed = 0,
) -> None:
    """Train the lung segmenter, and score it on the validation rows.

    After an interruption, the same command resumes. Without --data, it runs briefly on phantoms.
    """
    runner.configure_compilation_cache()
    from covidjax.segmentation import segmenter
    from experiments.presentation import open_result_writer
    from experiments.segmentation import protocol, training

    def load_split(split: str) -> list[training.Sample]:
        if data:
            return protocol.load_samples(data, split)
        return training.make_phantom_samples(PHANTOM_COUNT, seed + (1 if split == "train" else 2))

    with open_result_writer(out, "segmentation", data) as writer:
        samples, validation = protocol.split_off_validation(load_split("train"))
        splits = {"validation": validation} | ({"test": load_split("test")} if test else {})
        variables = {} if train else segmenter.load_pretrained_variables()
        for index, phase in enumerate(training.PHASES if train else ()):
            logger.info("Training phase %d of %d.", index + 1, len(training.PHASES))
            phase = phase if data else phase._replace(epochs=2)
            sample_count = training.SAMPLES_PER_EPOCH if data else 160
            result = training.train_phase(
                samples, validation, phase, variables, sample_count, seed + index
            )
            weights = segmenter.encode_weights(result.variables)
            (writer.directory / segmenter.WEIGHTS_FILE).write_bytes(weights)
            variables = segmenter.decode_weights(weights)  # used as stored, in float16
            history = result.history.rename(columns={"validation_accuracy": "validation_dice"})
            writer.write_table(f"phase{index + 1}", f"Phase {index + 1}, by epoch", history)
        for name, split in splits.items():
            writer.write_table(name, f"The {name} rows", protocol.score_masks(split, variables))
            table = protocol.score_robustness(split, variables)
            writer.write_table(f"{name}-robustness", f"The {name} rows, modified", table)
    logger.info("\nThe results are in %s.", out)


if __name__ == "__main__":
    runner.run_program(lambda: typer.run(main))
