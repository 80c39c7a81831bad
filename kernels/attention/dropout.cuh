// Which probabilities dropout keeps. That depends on the seed and on their places alone, so both passes and all kernels
// agree, and ops/attention/dropout.go does too.
//
// One draw of Philox4x32-7 (Salmon et al., "Parallel random numbers: as easy as 1, 2, 3") has a byte for each of four
// queries by four keys, which are 2n, 2n + 1, 2n + 8 and 2n + 9 of some 16. So a lane's part of a 16 by 16 accumulator
// fragment lies in one draw, transposed or not. A byte has only 256 values, so each draw dithers its threshold.
//
// A packed query is numbered among all tokens. Keys are numbered from the first that a query of their sequence sees.
#pragma once
#include "common/math.cuh"
#include "common/vector.cuh"

namespace gk {

struct Dropout {
  u32 seed[2], limit;  // the probability, times 2^24

  struct Draw {
    u32 words[4], threshold;

    __device__ u32 word(u32 query) const {
      return select(query & 8, select(query & 1, words[3], words[2]), select(query & 1, words[1], words[0]));
    }
    __device__ bool keeps(u32 word, u32 key) const {
      return (word >> (key % 2 * 8 + (key & 8) * 2) & 255) >= threshold;
    }
  };

  __device__ Draw draw(u32 batch, u32 head, u32 query, u32 key) const {
    u32 c[] = {key / 16 * 4 + key % 8 / 2, query / 16 * 4 + query % 8 / 2, head, batch};
#pragma unroll
    for (u32 round = 0; round < 7; ++round) {
      u64 a = u64(c[0]) * 0xd2511f53u, b = u64(c[2]) * 0xcd9e8d57u;
      c[0] = u32(b >> 32) ^ c[1] ^ (seed[0] + round * 0x9e3779b9u), c[1] = b;
      c[2] = u32(a >> 32) ^ c[3] ^ (seed[1] + round * 0xbb67ae85u), c[3] = a;
    }
    return {{c[0], c[1], c[2], c[3]}, (limit + ((c[0] ^ c[1] ^ c[2] ^ c[3]) >> 16)) >> 16};
  }

  __device__ bool keeps(u32 batch, u32 head, u32 query, u32 key) const {
    Draw drawn = draw(batch, head, query, key);
    return drawn.keeps(drawn.word(query), key);
  }

  // For a lane's eight accumulators of its two queries by 16 keys, from a multiple of 16 on. If Paired, the queries are
  // of one head, and 8 apart within an aligned 16.
  template <bool Paired>
  __device__ Vec<bool, 8> of_fragment(u32 batch, const int (&heads)[2], const int (&queries)[2], u32 key) const {
    key = key / 16 * 16 + threadIdx.x % 4 * 2;
    Draw upper = draw(batch, heads[0], queries[0], key),
         lower = Paired ? upper : draw(batch, heads[1], queries[1], key);
    u32 words[] = {upper.word(Paired ? queries[0] & 1 : queries[0]),
                   lower.word(Paired ? queries[0] & 1 | 8 : queries[1])};
    Vec<bool, 8> kept;
#pragma unroll
    for (int i = 0; i < 8; ++i) kept.at[i] = (i & 2 ? lower : upper).keeps(words[i / 2 % 2], i / 4 * 8 + i % 2);
    return kept;
  }

  // The same for its upper key and the one 8 further, by 16 queries. Bits 0 to 3 are the upper key's, and 16 to 19 the
  // other's.
  __device__ u32 of_transposed_fragment(u32 batch, u32 head, u32 query, u32 key) const {
    Draw drawn = draw(batch, head, query / 16 * 16 + threadIdx.x % 4 * 2, key);
    u32 kept = 0, carries = (256 - drawn.threshold) * 0x10001;
#pragma unroll
    for (int i = 0; i < 4; ++i)
      kept |= (__byte_perm(drawn.words[i], 0, 0x4240 + key % 2 * 0x101) + carries) >> (8 - i) & 0x10001 << i;
    return kept;
  }
};

// A job that drops some of its probabilities.
template <class Base> struct DropoutJob : Base {
  enum : bool { drops = true };

  f64 probability;
  const u64 *seed;

  __device__ Dropout dropout() const {
    u64 bits = *seed;
    return {{u32(bits), u32(bits >> 32)}, u32(f32(probability) * 16777216.0f)};
  }

  // The forward pass applies the gain by dividing by less.
  template <class C> __device__ C finish_row(C shift, C row_sum, i64 batch, i64 head, i64 i, bool stores) const {
    return Base::finish_row(shift, row_sum, batch, head, i, stores) * C(1 - probability);
  }

  // These two take the forward pass's places, in which a packed sequence's first token is its batch index.
  __device__ bool keeps(u32 batch, u32 head, u32 query, u32 key) const {
    return dropout().keeps(Base::ragged ? 0 : batch, head, Base::ragged ? batch + query : query, key);
  }

  template <bool Paired, int Count>
  __device__ void drop(f32 (&probs)[Count], int batch, const int (&heads)[2], const int (&queries)[2], u32 key) const {
    Dropout bits = dropout();
    int first = Base::ragged ? batch : 0;
#pragma unroll
    for (int j = 0; j < Count; j += 8) {
      auto kept = bits.of_fragment<Paired>(batch - first, heads, {first + queries[0], first + queries[1]}, key + 2 * j);
#pragma unroll
      for (int i = 0; i < 8; ++i) probs[j + i] = select(kept.at[i], probs[j + i], 0.0f);
    }
  }

  // The factor of the probabilities that are kept.
  template <class C> __device__ C gain() const { return probability < 1 ? divide(C(1), C(1 - probability)) : 0; }
};

}  // namespace gk
