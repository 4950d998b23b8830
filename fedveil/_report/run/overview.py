"""A run's results: headline figures, notes and warnings, and example counterfactuals."""

from collections import Counter
from collections.abc import Iterator
from statistics import fmean

from fedveil._report import units
from fedveil._report.page import Beside, Block, Fact, Facts, Table, Text
from fedveil._report.run.folder import Example, Run


def blocks(run: Run) -> list[Block]:
    return [*_cautions(run), Facts([*_results(run), *_protection(run), *_costs(run)]), *_remarks(run)]


def counterfactuals(run: Run) -> list[Block]:
    if run.summary is None or not (run.summary.counterfactuals or run.summary.counterfactual_examples):
        return []
    found: list[Block] = [
        Text(
            "A counterfactual is a row changed by the final model's generator, so that the predictor should "
            "give another class. It explains the model, not the world: a changed value need not be a "
            "possible one. Each example lists only its largest changes."
        )
    ]
    if quality := run.summary.counterfactuals:
        facts = [
            Fact("Validity", units.percent(quality.validity), "reach their target class"),
            Fact("Proximity", units.number(quality.proximity), "to the nearest training row of that class"),
            Fact("Sparsity", units.number(quality.sparsity), "features changed, on average"),
        ]
        found.append(Facts(facts))
    if examples := run.summary.counterfactual_examples:
        found.append(Beside([_example(example) for example in examples]))
    return found


def _example(example: Example) -> Table:
    def shown(value: str | float | None) -> str:
        return value if isinstance(value, str) else units.number(value)

    return Table(
        f"From {example.source} to {example.target}",
        ["Column", "Before", "After"],
        [[change.column, shown(change.before), shown(change.after)] for change in example.changes],
        caption="Valid: the predictor gives the target class."
        if example.valid
        else "Not valid: the predictor does not give the target class.",
    )


def _cautions(run: Run) -> Iterator[Text]:
    if run.summary is None:
        yield Text(
            f"This run is not finished: {len(run.rounds)} of {run.config.rounds} rounds are logged.",
            "warning",
        )
    if run.privacy and not run.privacy.private:
        yield Text("NOT PRIVATE: the noise follows from the seed, so no ε on this page holds.", "warning")


def _results(run: Run) -> Iterator[Fact]:
    if not run.rounds:
        return
    last, after = run.rounds[-1], f"after {units.count(len(run.rounds), 'round')}"
    if last.test_accuracy is not None:
        yield Fact("Test accuracy", units.percent(last.test_accuracy), after)
    elif last.validation_accuracy is not None:
        detail = f"{after}; optimistic if the rule uses these rows"
        yield Fact("Validation accuracy", units.percent(last.validation_accuracy), detail)
    else:
        yield Fact("Test accuracy", "not measured", f"{after}; only a simulation has test rows")
    if run.attackers:
        mean = units.percent(fmean(each.attacker_weight for each in run.rounds))
        yield Fact(
            "Attackers' weight", units.percent(last.attacker_weight), f"in the last round; {mean} on average"
        )
    if run.summary and run.summary.backdoor_success is not None:
        success = units.percent(run.summary.backdoor_success)
        yield Fact("Backdoor success", success, "of triggered rows get the attacker's class")


def _protection(run: Run) -> Iterator[Fact]:
    if run.config.encrypted:
        parameters = run.summary.encryption if run.summary else None
        yield Fact("Encryption", "CKKS", parameters or "updates reach the server encrypted")
    else:
        yield Fact("Encryption", "none", "the server saw every update")
    if (privacy := run.privacy) is None:
        yield Fact("Differential privacy", "none", "nothing bounds what the model reveals")
        return
    epsilon = f"ε = {units.number(run.epsilon)}"
    if privacy.private:
        yield Fact("Differential privacy", epsilon, f"{privacy.terms}, by {privacy.mechanism}")
    else:
        yield Fact(
            "Differential privacy", "NOT PRIVATE", f"with secret noise, {epsilon} {privacy.terms}", True
        )


def _costs(run: Run) -> Iterator[Fact]:
    if not run.rounds:
        return
    wall = sum(each.wall_seconds for each in run.rounds)
    cpu = sum(sum(phases.values()) for each in run.rounds for phases in each.cpu_seconds.values())
    traffic = sum(sum(each.bytes.values()) for each in run.rounds)
    yield Fact("Time in rounds", units.seconds(wall), f"{units.seconds(cpu)} of CPU")
    yield Fact("Traffic", units.size(traffic), "over all links")


def _remarks(run: Run) -> Iterator[Text]:
    summary, warnings = run.summary, list(run.warnings)
    if summary is None:
        seen = Counter(warning for each in run.rounds for warning in each.warnings)
        seen.update(f"the model was kept, as {each.kept}" for each in run.rounds if each.kept)
        warnings += [f"{text} ({times} of {len(run.rounds)} rounds)" for text, times in seen.most_common(5)]
    for warning in warnings:
        yield Text(f"Warning: {warning}", "warning")
    if summary is None:
        return
    if alone := summary.baselines:
        yield Text(
            f"Without federating, test accuracy is {units.percent(alone.centralised)} on all rows in one "
            f"place, {units.percent(alone.client_alone_mean)} for the average client alone, and "
            f"{units.percent(alone.validation_alone)} on the server's validation rows alone."
        )
    if uncovered := summary.uncovered:
        yield Text(
            f"The validation rows do not cover {uncovered.client}. Accuracy on rows like its own is "
            f"{units.percent(uncovered.accuracy)}; its mean weight is {units.percent(uncovered.weight)}, and "
            f"its share of the honest rows {units.percent(uncovered.fair_weight)}."
        )
    for note in summary.notes:
        yield Text(f"Note: {note}", "aside")
