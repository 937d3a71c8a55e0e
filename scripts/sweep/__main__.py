"""Check accumulation and Muon's split on every class of transformers' auto mappings that can be built tiny.

Run it from the repository's root as ``python -m scripts.sweep [CLASS ...]``.
"""

import argparse
import gc
import logging
import warnings
from collections import Counter

import transformers

import hf_lr_extras
from scripts.sweep import checks, tiny_models


def main() -> None:
    tasks = tiny_models.classes()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(tasks))
    transformers.logging.set_verbosity(logging.CRITICAL)
    logging.getLogger("hf_lr_extras").setLevel(logging.ERROR)
    warnings.simplefilter("ignore")
    tally: Counter[str] = Counter()
    for name in parser.parse_args().names:
        try:
            model, batch = tiny_models.build(name)
            expected = checks.large_batch_gradient(model, batch)
            stock = checks.accumulation_error(transformers, model, batch, expected)
            if not stock >= 0:
                raise ValueError("the gradient is zero or not finite")
        except Exception as error:
            tally["left out: it does not build or train this way, without us"] += 1
            print(f"{name}: left out ({type(error).__name__}: {str(error)[:70]!r})")
            continue
        ours = checks.accumulation_error(hf_lr_extras, model, batch, expected)
        verdict = "agrees" if ours <= checks.AGREES else checks.why_no_weighting_fits(model, batch, expected)
        try:
            misplaced = checks.misplaced_by_muon(model, batch)
        except ValueError as error:
            misplaced = [str(error)]
        found = {
            f"task {tasks[name]}": True,
            f"accumulation: {verdict or 'wrongly weighted'}": True,
            "accumulation: agrees under the stock Trainer": stock <= checks.AGREES,
            "accumulation: further off than stock": not ours <= stock + checks.AGREES,
            f"Muon's split: {'differs' if misplaced else 'as expected'}": True,
        }
        tally.update(key for key, holds in found.items() if holds)
        print(f"{name}: ours {ours:.1e}, stock {stock:.1e}, {verdict or 'wrongly weighted'}", *misplaced, flush=True)
        del model
        gc.collect()
        gc.freeze()  # Every train() collects garbage, which is slow among the imports of a thousand models.
    gc.unfreeze()
    print(f"\ntransformers {transformers.__version__}", *(f"{n:5} {key}" for key, n in sorted(tally.items())), sep="\n")


main()
