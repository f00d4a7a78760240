"""`fastact.OpenMax`, against a direct implementation of the paper."""

import pickle

import numpy as np
import pytest
from scipy import optimize, special, stats
from scipy.spatial import distance as distances
from sklearn.base import clone
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline

import fastact as fa

from ..support import assert_same_bits, random_normal

CLASSES = 5
LABELS = np.arange(400) % CLASSES
LOGITS = 6 * np.eye(CLASSES)[LABELS] + random_normal((400, CLASSES), float, std=1.5)
QUERIES = np.concatenate([LOGITS[:30], random_normal((30, CLASSES), float, seed=1) + 4])
METRICS = {
    "euclidean": distances.euclidean,
    "cosine": distances.cosine,
    "eucos": lambda u, v: distances.euclidean(u, v) / 200 + distances.cosine(u, v),
}


def compute_reference(metric, tail_size, alpha):
    """The paper's algorithm, one row at a time, with the likelihood maximised by SciPy."""
    models = []
    for label in range(CLASSES):
        rows = LOGITS[(label == LABELS) & (LOGITS.argmax(1) == label)]
        tail = np.sort([metric(row, rows.mean(0)) for row in rows])[-tail_size:]
        # The logarithm of a Weibull variable has a left-skewed Gumbel distribution.
        logs = np.log((tail - tail[0] + 10_000) / 10_000)
        centre, width = stats.gumbel_l.fit(logs / logs.max(), optimizer=optimize.fmin)
        models.append(
            (rows.mean(0), tail[0], stats.gumbel_l(centre * logs.max(), width * logs.max()))
        )
    for row in QUERIES:
        revised = np.append(row, 0)
        for i, label in enumerate(np.argsort(-row)[:alpha], 1):
            mean, start, gumbel = models[label]
            with np.errstate(over="ignore"):
                cdf = gumbel.cdf(np.log((metric(row, mean) - start + 10_000) / 10_000))
            transferred = row[label] * cdf * (alpha + 1 - i) / alpha
            revised[label] -= transferred
            revised[-1] += transferred
        yield special.softmax(revised)


@pytest.mark.parametrize("distance", METRICS)
@pytest.mark.parametrize(("tail_size", "alpha"), [(20, 10), (7, 2)])
def test_probabilities(distance, tail_size, alpha):
    model = fa.OpenMax(tail_size, alpha, distance).fit(LOGITS, LABELS)
    expected = np.array(list(compute_reference(METRICS[distance], tail_size, min(alpha, CLASSES))))
    np.testing.assert_allclose(model.predict_proba(QUERIES), expected, rtol=1e-6)
    np.testing.assert_array_equal(model.predict(QUERIES), model.classes_[expected.argmax(1)])
    assert -1 in model.predict(QUERIES)


def test_row_is_independent_of_its_batch():
    model, rows = fa.OpenMax().fit(LOGITS, LABELS), np.tile(QUERIES, (200, 1)).astype(np.float32)
    batched = model.predict_proba(np.asfortranarray(rows))
    assert batched.dtype == np.float32
    for k in (0, 41, 11_999):
        assert_same_bits(model.predict_proba(rows[k : k + 1])[0], batched[k])


def test_non_finite_and_empty_input():
    model = fa.OpenMax(alpha=1).fit(LOGITS.tolist(), LABELS.tolist())
    rows = np.zeros((4, CLASSES))
    rows[1:, -1] = np.nan, np.inf, -np.inf
    assert np.isnan(model.predict_proba(rows)).all(axis=1).tolist() == [False, True, True, True]
    assert model.predict(rows)[1:].tolist() == [-1, -1, -1]
    assert model.predict_proba(rows[:0]).shape == (0, CLASSES + 1)


def test_scikit_learn_conventions():
    model = clone(fa.OpenMax(alpha=3)).set_params(tail_size=5)
    assert repr(model) == "OpenMax(tail_size=5, alpha=3, distance='eucos')"
    assert cross_val_score(make_pipeline(model), LOGITS, LABELS, cv=3).min() > 0.8
    restored = pickle.loads(pickle.dumps(model.fit(LOGITS, LABELS)))
    assert_same_bits(restored.predict_proba(QUERIES), model.predict_proba(QUERIES))


@pytest.mark.parametrize(
    ("options", "logits", "labels", "message"),
    [
        ({}, LOGITS[LABELS != 3], LABELS[LABELS != 3], "class 3 has 0 correctly classified rows"),
        (
            {},
            np.where(LABELS[:, None] == 2, np.eye(CLASSES)[2], LOGITS),
            LABELS,
            "of class 2 are all",
        ),
        ({}, np.where(LABELS[:, None] == 1, np.nan, LOGITS), LABELS, r"row 1 .*\(class 1\)"),
        ({}, LOGITS, LABELS + 1, "from 0 to 4, got 5"),
        ({}, LOGITS, LABELS.astype(str), "from 0 to 4, got '0'"),
        ({}, LOGITS, LABELS[1:], r"shape \(400,\)"),
        ({}, LOGITS[0], LABELS, r"shape \(rows, classes\)"),
        ({"tail_size": 1}, LOGITS, LABELS, "tail_size must be"),
        ({"distance": "manhattan"}, LOGITS, LABELS, "distance must be"),
    ],
)
def test_invalid_fit_raises_and_leaves_the_model_unfitted(options, logits, labels, message):
    model = fa.OpenMax(**options)
    with pytest.raises(ValueError, match=message):
        model.fit(logits, labels)
    with pytest.raises(ValueError, match="not fitted"):
        model.predict(QUERIES)


def test_class_count_must_match_the_fit():
    with pytest.raises(ValueError, match="must have 5 columns"):
        fa.OpenMax().fit(LOGITS, LABELS).predict(QUERIES[:, :4])
