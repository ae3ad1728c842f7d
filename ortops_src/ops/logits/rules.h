// What AdjustLogits does to a row, for both devices. Wrong bounds are clamped, so every read is in its
// tensor.
#pragma once

#include <climits>

#include "core/math.h"
#include "ops/logits/logits.h"

namespace ortops {

struct Span {
  int begin, end;
};

// The part of bounds[0] to bounds[1] that lies in 0 to `limit`.
ORTOPS_ANY_DEVICE Span span_within(const int32_t* bounds, int limit) {
  const int begin = bounds[0] < 0 ? 0 : bounds[0] < limit ? bounds[0] : limit;
  return {begin, bounds[1] < begin ? begin : bounds[1] < limit ? bounds[1] : limit};
}

// The tokens of input_ids that lead to a row.
struct Path {
  int32_t tokens[kMaxRowsEach];
  int count;

  ORTOPS_ANY_DEVICE void read(const AdjustParams& p, int row) {
    const int own = row % p.rows_each;
    int found = 0;
    for (int node = 0; node <= own; ++node) {
      const int token = p.input_ids[row - own + node];
      if (token != -1 && (!p.ancestors || p.ancestors[int64_t{row} * p.rows_each + node]))
        tokens[found++] = token;
    }
    count = found;
  }
};

// A row's tokens: its request's history, and then its path.
struct Sequence {
  const int32_t *history, *path;
  int known, length, prompt;  // the tokens of the history, of the whole, and of the prompt

  ORTOPS_ANY_DEVICE Sequence(const AdjustParams& p, int request, const Path& own) {
    const Span span = span_within(p.history_starts + request, p.history_size);
    history = p.history + span.begin, path = own.tokens;
    known = span.end - span.begin, length = known + own.count;
    const int given = p.prompt_lengths[request];
    prompt = given < 0 ? 0 : given < length ? given : length;
  }

  ORTOPS_ANY_DEVICE int operator[](int index) const {
    return index < known ? history[index] : path[index - known];
  }

  // Whether the token at `index` would repeat an n-gram, for n > 0.
  ORTOPS_ANY_DEVICE bool would_repeat(int index, int n) const {
    if (index < n - 1) return false;
    for (int back = 1; back < n; ++back) {
      if ((*this)[index - back] != (*this)[length - back]) return false;
    }
    return true;
  }
};

ORTOPS_ANY_DEVICE Span rules_of(const AdjustParams& p, int request) {
  return p.rule_spans ? span_within(p.rule_spans + 2 * int64_t{request}, p.rules) : Span{0, 0};
}

// The last token of a rule's word.
ORTOPS_ANY_DEVICE const int32_t* rule_token(const AdjustParams& p, int rule) {
  return p.rule_tokens + (int64_t{rule} + 1) * p.rule_length - 1;
}

ORTOPS_ANY_DEVICE bool rule_applies(const AdjustParams& p, int rule, const Sequence& sequence) {
  const int32_t* last = rule_token(p, rule);
  for (int back = 1; back < p.rule_length && last[-back] != -1; ++back) {
    if (back > sequence.length || last[-back] != sequence[sequence.length - back]) return false;
  }
  return sequence.length - sequence.prompt < p.rule_until[rule];
}

// The tokens that a grammar allows in one row. A row without a mask allows all.
struct TokenMask {
  const int32_t* words = nullptr;

  ORTOPS_ANY_DEVICE TokenMask(const AdjustParams& p, int row) {
    const int index = p.mask_rows ? p.mask_rows[row] : -1;
    if (index >= 0 && index < p.masks) words = p.token_masks + int64_t{index} * ((p.vocabulary + 31) / 32);
  }

  ORTOPS_ANY_DEVICE bool allows(int token) const { return !words || (words[token / 32] >> token % 32 & 1); }
};

struct Penalties {
  float repetition, presence, frequency;
  int ngram_size;

  ORTOPS_ANY_DEVICE Penalties(const AdjustParams& p, int request)
      : repetition(p.repetition ? p.repetition[request] : 1),
        presence(p.presence ? p.presence[request] : 0),
        frequency(p.frequency ? p.frequency[request] : 0),
        ngram_size(p.ngram_sizes ? p.ngram_sizes[request] : 0) {}

  ORTOPS_ANY_DEVICE bool are_neutral() const { return repetition == 1 && presence == 0 && frequency == 0; }

  // For a token of the sequence, which is `count` of its new tokens.
  ORTOPS_ANY_DEVICE float applied(float logit, int count) const {
    logit = logit < 0 ? logit * repetition : logit / repetition;
    return count ? logit - (frequency * count + presence) : logit;
  }
};

ORTOPS_ANY_DEVICE bool has_timestamps(const AdjustParams& p, int request) {
  return p.timestamp_ids && p.timestamp_ids[3 * int64_t{request} + 1] > 0;
}

// Whisper's grammar: a transcript starts with a timestamp, later ones come in pairs, and time goes forward.
struct TimestampRules {
  int first;                   // the id of time 0. All later ids are timestamps.
  int lowest_word = 0;         // that may come next; a word is any id before `first`
  int after, up_to = INT_MAX;  // the timestamps that may come next

  ORTOPS_ANY_DEVICE TimestampRules(const AdjustParams& p, int request, const Sequence& sequence) {
    const int32_t* ids = p.timestamp_ids + 3 * int64_t{request};
    first = ids[1], after = first - 1;
    const int last = sequence.length - 1;
    int latest = last;
    while (latest >= sequence.prompt && sequence[latest] < first) --latest;
    if (last < sequence.prompt) {
      lowest_word = first, up_to = ids[2];
    } else if (latest < last) {  // within a segment
      if (latest >= sequence.prompt) after = sequence[latest];
    } else if (last == sequence.prompt || sequence[last - 1] >= first) {  // a segment has just opened
      up_to = after;
    } else {  // one has just closed, and the next may open at the same time
      lowest_word = ids[0], after = sequence[last] - 1;
    }
  }

  ORTOPS_ANY_DEVICE bool allows(int token) const {
    // The id before the timestamps is <|notimestamps|>.
    return token < first ? token >= lowest_word && token != first - 1 : token > after && token <= up_to;
  }
};

// For a maximum that a NaN must not escape.
ORTOPS_ANY_DEVICE float nan_as_largest(float logit) { return logit == logit ? logit : INFINITY; }

// Whether the timestamps together are likelier than any word. `sum` is that of e^(logit - best_timestamp).
ORTOPS_ANY_DEVICE bool timestamps_win(float best_word, float best_timestamp, float sum) {
  return fabsf(best_timestamp) < INFINITY && best_timestamp + logf(sum) > best_word;
}

}  // namespace ortops
