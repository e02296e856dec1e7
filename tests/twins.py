"""Slow reference implementations of the fast paths, written straight from the definitions."""

import math
from collections import defaultdict
from itertools import groupby, product

import torch


def candidates(row, t, padding_idx, window=None, never=(), always=()):
    if row[t] == padding_idx:
        return set()
    earlier = row[0 if window is None else max(t - window, 0) : t]
    return {*earlier, *always} - {row[t], padding_idx, *never}


def log_one_minus(logits, token):
    """log(1 - p(token)), as the log of the sum of the other probabilities."""
    others = torch.cat([logits[:token], logits[token + 1 :]])
    return others.logsumexp(0) - logits.logsumexp(0)


def token_loss(logits, targets, padding_idx, alpha=1.0, smoothing=0.0, **options):
    loss = logits.sum() * 0
    for scores, row in zip(logits, targets.tolist(), strict=True):
        for t, target in enumerate(row):
            if target == padding_idx:
                continue
            log_probs = scores[t].log_softmax(0)
            others = (log_probs.sum() - log_probs[target]) / (len(log_probs) - 1)
            loss = loss - (1 - smoothing) * log_probs[target] - smoothing * others
            for token in candidates(row, t, padding_idx, **options):
                loss = loss - alpha * log_one_minus(scores[t], token)
    return loss


def repeat_mask(row, n, prefix=()):
    text = [*prefix, *row]
    seen = set()
    marked = [False] * len(text)
    for start in range(len(text) - n + 1):
        ngram = tuple(text[start : start + n])
        if ngram in seen:
            marked[start : start + n] = [True] * n
        seen.add(ngram)
    return marked[len(prefix) :]


def loop_mask(row, n, prompt=()):
    def times(gram, text):
        return sum(list(text[i : i + n]) == gram for i in range(len(text)))

    marked = [False] * len(row)
    for start in range(len(row) - n + 1):
        gram = row[start : start + n]
        if -100 not in gram and times(gram, row[: start + n]) > max(times(gram, prompt), 1):
            marked[start : start + n] = [True] * n
    return marked


def pairwise_loss(logits, row, marked, window):
    """Of one row's [time, vocabulary] logits."""
    lead = {
        t: logits[t, token] - torch.cat([logits[t, :token], logits[t, token + 1 :]]).max()
        for t, token in enumerate(row)
        if marked[t]
    }
    weakest = set()
    for start in range(len(row)):
        run = range(start, start + window)
        if all(t in lead for t in run):
            weakest.add(min(run, key=lambda t: lead[t].item()))
    loss = 0 * logits.sum()
    for t in weakest:
        loss = loss - torch.log(1 - lead[t].double().sigmoid())
    return loss


def next_logits(model, tokens, source=None):
    """Stock fairseq's log-probabilities after a list of tokens, with no cache."""
    text = torch.tensor([tokens])
    if source is None:
        output = model(text)
    else:
        output = model(torch.tensor([source]), torch.tensor([len(source)]), text)
    return model.get_normalized_probs(output, log_probs=True)[0, -1]


def allowed_next(model, tokens, block=0, source=None):
    scores = next_logits(model, tokens, source).detach().clone()
    scores[model.decoder.dictionary.pad()] = -math.inf
    for start in range(len(tokens) - block + 1 if block else 0):
        if tokens[start : start + block - 1] == tokens[len(tokens) - block + 1 :]:
            scores[tokens[start + block - 1]] = -math.inf
    return scores


def beam_search(model, prefix, length, beam=1, block=0):
    hypotheses = [(0.0, list(prefix))]
    for _ in range(length):
        longer = []
        for total, tokens in hypotheses:
            for token, score in enumerate(allowed_next(model, tokens, block).tolist()):
                longer.append((total + score, [*tokens, token]))
        hypotheses = sorted(longer, key=lambda pair: -pair[0])[:beam]
    return hypotheses[0][1][len(prefix) :]


def sequence_loss(model, prefix, length, n, count_prefix=False):
    """Greedy search under autograd, one step and one prefix at a time."""
    tokens = list(prefix)
    penalties = []
    for _ in range(length):
        tokens.append(int(allowed_next(model, tokens).argmax()))
        penalties.append(-log_one_minus(next_logits(model, tokens[:-1]), tokens[-1]))
    marked = repeat_mask(tokens[len(prefix) :], n, prefix if count_prefix else ())
    return sum(penalty for penalty, mark in zip(penalties, marked, strict=True) if mark)


def digamma(x):
    return float(torch.tensor(x, dtype=torch.float64).digamma())


def distances(j, source, target):
    """How far each source word is from the diagonal, at the target's place `j`."""
    return [abs(j / len(target) - (i + 1) / len(source)) for i in range(len(source))]


def normalised(weights):
    return [weight / sum(weights) for weight in weights]


def dot(xs, ys):
    return sum(x * y for x, y in zip(xs, ys, strict=True))


def fit_tension(tension, places, observed):
    """Eight gradient steps, which bring the expected distance near the observed one."""
    for _ in range(8):
        expected = 0.0
        for j, source, target in places:
            row = distances(j + 1, source, target)
            prior = normalised([math.exp(-tension * distance) for distance in row])
            expected += dot(prior, row)
        tension += 20 * (expected - observed) / len(places)
        tension = min(max(tension, 0.1), 14)
    return tension


def align(pairs):
    """Five rounds of `fast_align -d -o -v -N`, a word at a time."""

    def posterior(j, source, target):
        far = zip(source, distances(j + 1, source, target), strict=True)
        return normalised([lexicon[s, target[j]] * math.exp(-tension * d) for s, d in far])

    places = [(j, source, target) for source, target in pairs for j in range(len(target))]
    lexicon = defaultdict(lambda: 1.0)
    tension = 4.0
    for done in range(4):
        counts = defaultdict(lambda: 0.01)
        totals = defaultdict(float)
        observed = 0.0
        for j, source, target in places:
            shares = posterior(j, source, target)
            observed += dot(shares, distances(j, source, target))
            for word, share in zip(source, shares, strict=True):
                counts[word, target[j]] += share
        for (word, _), count in counts.items():
            totals[word] += count
        lexicon = {k: math.exp(digamma(c) - digamma(totals[k[0]])) for k, c in counts.items()}
        if done:
            tension = fit_tension(tension, places, observed)
    return [[posterior(j, source, target) for j in range(len(target))] for source, target in pairs]


def ctc_alignments(tokens, length, blank=0):
    """Every output of this length that gives the tokens. The last one has the last place alone."""
    rows = product({blank, *tokens[:-1]}, repeat=length - 1)
    return [
        [*row, tokens[-1]]
        for row in rows
        if [token for token, _ in groupby(row) if token != blank] == tokens[:-1]
    ]


def log_sum_of_alignments(scores, tokens):
    """`scores` is [output, vocabulary]."""
    paths = torch.tensor(ctc_alignments(tokens, len(scores)))
    return scores[range(len(scores)), paths].sum(dim=1).logsumexp(dim=0)
