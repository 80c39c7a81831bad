// Draws an index from softmax(logits / temperature), after the filters top-k, top-p and min-p, by inverting the
// distribution in the order of the indices. A cluster takes a row, and selects as sorting/select.cuh describes.
//
// A token's weight is exp((logit - maximum) / temperature) in fixed point, so that its sums are exact. If the survivors
// of top-k or top-p are among the listed candidates, one block finishes from the list. Otherwise radix selects find the
// filters' thresholds, and a last pass sums the survivors. Both ways give the same token.
//
// Limited by latency for a few rows. For many, by memory bandwidth with top-k, and by the exponentials without.
#pragma once
#include "common/index.cuh"
#include "sorting/select.cuh"

namespace gk {

// A number, or an array of 4 or 8 bytes an element. Its type is known at run time, so that one kernel serves all.
struct RowSetting {
  const u8 *data;
  i64 bytes;  // zero for the number
  f64 number;

  __device__ u64 load(i64 offset) const {
    u64 bits = bit_cast<u64>(number);
    if (bytes == 4) bits = reinterpret_cast<const u32 *>(data)[offset];
    if (bytes == 8) bits = reinterpret_cast<const u64 *>(data)[offset];
    return bits;
  }
  __device__ f64 as_float(u64 bits) const { return bytes == 4 ? bit_cast<f32>(u32(bits)) : bit_cast<f64>(bits); }
  __device__ i64 as_integer(u64 bits) const { return bytes == 4 ? i32(bits) : bits; }
};

template <class Config> struct Sample : Config {
  using Config::Capacity, Config::Threads, Config::Rank, Config::BlocksPerSM;
  using typename Config::Index;
  using T = typename Config::Element;
  using Real = compute_t<T>;
  using Select = Selection<Config>;
  using Row = typename Select::Row;
  using Bits = typename Select::Bits;
  using Key = typename Select::Key;
  using Entry = typename Select::Entry;
  using Sums = typename Select::template Pair<u64>;

  static constexpr int threads = Threads, resident = BlocksPerSM, bins = Select::bins;
  static constexpr int likely_nucleus = 96;  // the candidates that top-p tries first
  static_assert(Capacity <= bins, "the list's sums take the histogram's place");

  struct Params {
    i64 *out;
    const Bits *logits;
    RowSetting uniform, temperature, top_k, top_p, min_p;
    i64 fraction_bits;  // of a weight
    RowShape shape;
    Walk<Rank, 7> rows;
  };

  __device__ static Real value(Bits bits) { return convert<Real>(bit_cast<T>(bits)); }
  __device__ static Real value_of_key(Key key) { return value(from_ordered<T>(key)); }

  // A row's distribution, and where to invert it.
  struct Draw {
    Real top, rate, one;  // the rate includes log2(e), and one is the greatest weight
    f64 uniform, top_p;
    u64 least_weight;

    // How many powers of two a token lies below the top. An infinite logit at the top gives NaN, and so zero.
    __device__ Real depth(Real x) const { return fmax((top - x) * rate, Real(0)); }

    __device__ u64 weight(Real x) const {
      if constexpr (same<Real, f64>) return u64(exp2(-depth(x)) * one);
      else return u64(approximate_exp2(-depth(x)) * one);
    }

    // A token survives top-p if less than this weight is ahead of it.
    __device__ u64 nucleus(u64 total) const {
      return top_p < 1 ? min(max(__double2ull_ru(top_p * f64(total)), 1ull), total) : total;
    }

    // The token is the first whose cumulated weight exceeds this.
    __device__ u64 target(u64 total) const { return min(u64(uniform * f64(total)), total - 1); }
  };

  // What top-k and top-p leave: the logits above a threshold, and those at it but for the first `dropped`.
  struct Cut {
    Key threshold;
    u64 dropped;
  };

  // Calls visit(at, entry, sums) for each of the list's entries, with the sums of add(sums, entry, i) over all i. Four
  // lanes share an entry.
  template <class Add, class Visit>
  __device__ static void for_each_pair(Select &select, u32 count, Add add, Visit visit) {
    constexpr int team = 4;
    auto plus = [](u64 a, u64 b) { return a + b; };
#pragma unroll 1
    for (u32 first = select.warp * (32 / team); first < count; first += Threads / team) {
      u32 at = first + select.lane / team;
      Entry entry = select.s.list[min(at, count - 1)];
      Sums sums = {};
#pragma unroll 4
      for (u32 i = select.lane % team; i < count; i += team) add(sums, entry, i);
      sums = {LaneReduction<team>::reduce(sums.first, plus), LaneReduction<team>::reduce(sums.second, plus)};
      if (at < count && select.lane % team == 0) visit(at, sums);
    }
  }

  // By one block, whose list holds all the survivors. `total` is the row's weight, or zero if top-k decides it.
  __device__ static void draw_from_list(Select &select, const Draw &draw, u32 count, u64 k, u64 total, i64 *out) {
    const Entry *list = select.s.list;
    u64 *weights = select.s.merged, *ahead = select.outbox().words;
#pragma unroll 1
    for (u32 i = threadIdx.x; i < count; i += Threads) weights[i] = draw.weight(value_of_key(list[i].key));
    __syncthreads();
    auto add_if_ahead = [&](Sums &sums, Entry entry, u32 i) {
      Entry other = list[i];
      sums.first += other.key > entry.key | (other.key == entry.key & other.index > entry.index) ? weights[i] : 0;
      sums.second = u32(sums.second) + (other.key > entry.key);
    };
    for_each_pair(select, count, add_if_ahead,
                  [&](u32 at, Sums sums) { ahead[at] = sums.second < k ? sums.first : ~0ull; });
    __syncthreads();
    if (total == 0) {
#pragma unroll 1
      for (u32 i = select.lane; i < count; i += 32) total += ahead[i] != ~0ull ? weights[i] : 0;
      total = WarpIntegers::sum(total);
      __syncthreads();
    }
    u64 nucleus = draw.nucleus(total);
#pragma unroll 1
    for (u32 i = threadIdx.x; i < count; i += Threads)
      if (ahead[i] >= nucleus || weights[i] < draw.least_weight) weights[i] = 0;
    __syncthreads();
    auto add_if_before = [&](Sums &sums, Entry entry, u32 i) {
      sums += {list[i].index < entry.index ? weights[i] : 0, weights[i]};
    };
    for_each_pair(select, count, add_if_before, [&](u32 at, Sums sums) {
      if (draw.target(sums.second) - sums.first < weights[at]) *out = list[at].index;
    });
  }

  // The least key from lo to hi for which a monotonic test holds, as it does for hi. A warp searches 32 ways.
  template <class Test> __device__ static Key first_key(Key lo, Key hi, Test test) {
#pragma unroll 1
    while (lo < hi) {
      Key stride = (hi - lo) / 32 + 1, offset = threadIdx.x % 32 * stride + stride - 1;
      lo += (__ffs(__ballot_sync(~0u, test(lo + min(offset, hi - lo)))) - 1) * stride;
      hi = lo + min(stride - 1, hi - lo);
    }
    return lo;
  }

  // A radix select by weight, among the keys from `floor` on. Its first digit is linear in the logit, which spreads a
  // row evenly enough that the atomics seldom meet. The threads' maxima say how far the logits reach.
  __device__ static Cut cut_nucleus(Select &select, const Draw &draw, Key floor, Real deepest) {
    Real reach = fmin(fmax(3 * draw.depth(value_of_key(select.least)), Real(1e-6)), deepest),
         bins_per_depth = bins / reach;
    auto digit = [&](Real x) { return bins - 1 - u32(fmin(draw.depth(x) * bins_per_depth, Real(bins - 1))); };
    typename Select::template Range<u64> range = {floor, select.top};
    u64 nucleus;
    Real lo = value_of_key(floor);
    auto fill = [&](auto &histogram) {
      select.row.for_each([&](Bits bits, Index) {
        u64 weight = draw.weight(value(bits));
        if (value(bits) >= lo && weight) histogram.add(digit(value(bits)), weight);
      });
    };
    u32 bin = select.template find_bin<false>(range, fill, [&](u64 total) { return nucleus = draw.nucleus(total); });
    range.lo = first_key(floor, select.top, [&](Key key) { return digit(value_of_key(key)) >= bin; });
    if (bin < bins - 1)
      range.hi = first_key(range.lo, select.top, [&](Key key) { return digit(value_of_key(key)) > bin; }) - 1;
    // Bit i says whether this thread's vectors i, i + 32 and so on may hold a key of the range.
    u32 inside = ~0u >> (32 - min(select.row.vectors / Threads + 1, Index(32)));
    u64 all_survive = nucleus - 1 + draw.weight(value_of_key(range.lo));  // if the range holds no more than this
    select.template narrow<false>(range, nucleus, all_survive, [&](auto add) {
      Real lo = value_of_key(range.lo), hi = value_of_key(range.hi);
      u32 left = inside;
#pragma unroll 1
      for (inside = 0; left; left &= left - 1) {
        int i = __ffs(left) - 1;
        select.row.for_each(threadIdx.x + i * Threads, select.row.vectors, 32 * Threads, [&](Bits bits, Index) {
          if (value(bits) >= lo && value(bits) <= hi) add(Row::key(bits), draw.weight(value(bits))), inside |= 1u << i;
        });
      }
    });
    return {range.lo, (range.above + range.inside - nucleus) / draw.weight(value_of_key(range.lo))};
  }

  // Sums the survivors by segment. The warp whose segment holds the target then searches it, 32 ways at a time.
  __device__ static void draw_from_row(Select &select, const Draw &draw, Cut cut, i64 *out) {
    Real threshold = value_of_key(cut.threshold);
    u64 tie_weight = draw.weight(threshold) >= draw.least_weight ? draw.weight(threshold) : 0;
    auto add = [&](Sums &sums, Bits bits, Index) {
      u64 weight = draw.weight(value(bits));
      if (value(bits) > threshold && weight >= draw.least_weight) sums.first += weight;
      sums.second = Index(sums.second) + (value(bits) == threshold);
    };
    auto cumulated = [&](Sums sums) { return sums.first + (max(sums.second, cut.dropped) - cut.dropped) * tie_weight; };
    auto sums = select.template prefix_sums<u64>(add);
    select.cluster.arrive();
    Sums before = sums.before, through = before;
    through += sums.inside;
    u64 target = draw.target(cumulated(sums.total));
    if (target < cumulated(before) || target >= cumulated(through)) return;
    Index first = select.segment(select.warp) * Row::length, end = select.segment(select.warp + 1) * Row::length;
#pragma unroll 1
    while (end - first > 1) {
      Index each = (end - first + 31) / 32 | 1;  // odd, to avoid bank conflicts
      Index from = min(first + select.lane * each, end), to = min(from + each, end);
      Sums own = {};
#pragma unroll 4
      for (Index at = from; at < to; ++at) add(own, select.row.element(at), 0);
      through = {before.first + LaneTeam<32>::scan(own.first), before.second + LaneTeam<32>::scan(own.second)};
      u32 owner = __ffs(__ballot_sync(~0u, cumulated(through) > target)) - 1;
      before = {__shfl_sync(~0u, through.first - own.first, owner),
                __shfl_sync(~0u, through.second - own.second, owner)};
      first = __shfl_sync(~0u, from, owner), end = __shfl_sync(~0u, to, owner);
    }
    if (select.lane == 0) *out = select.row.start + first;
  }

  // Whether the row has no NaN and a finite logit.
  __device__ static bool is_sound(Select &select) {
    Key lowest = Row::key(Row::worst), highest = Row::key(Row::worst ^ Row::sign);
    if (select.top != highest) return select.top > lowest && select.top < highest;
    auto count = [&](auto &sums, Bits bits, Index) { sums.first += fabs(value(bits)) < infinity<Real>(); };
    return select.template prefix_sums<Index>(count).total.first > 0;
  }

  __device__ static void run(const Params &p) {
    __shared__ typename Select::Shared shared;
    Cluster cluster(p.shape.cluster);
    auto place = p.rows.locate(cluster.number());
    i64 *out = p.out + place.offset[0];
    Select select(shared, cluster, p.logits + place.offset[1], p.shape);
    // These loads overlap the row's.
    u64 given[] = {p.uniform.load(place.offset[2]), p.temperature.load(place.offset[3]), p.top_k.load(place.offset[4]),
                   p.top_p.load(place.offset[5]), p.min_p.load(place.offset[6])};
    select.share_maxima();

    f64 uniform = p.uniform.as_float(given[0]), temperature = p.temperature.as_float(given[1]);
    f64 top_p = p.top_p.as_float(given[3]), min_p = p.min_p.as_float(given[4]);
    i64 top_k = p.top_k.as_integer(given[2]);
    bool valid = uniform >= 0 && uniform < 1 && temperature >= 0 && top_k >= 0 && top_p >= 0 && top_p <= 1 &&
                 min_p >= 0 && min_p <= 1;
    if (!valid || !is_sound(select)) {
      if (cluster.rank == 0 && threadIdx.x == 0) *out = -1;
      return cluster.sync();
    }
    if (temperature == 0) uniform = 0, top_k = 1, top_p = 1;  // the first of the greatest

    // The rate is finite and not zero, so that its product with a difference of zero or infinity is a number.
    constexpr Real tiny = same<Real, f64> ? 0x1p-1022 : 0x1p-126;
    Real one = 1ull << p.fraction_bits,
         rate = fmin(fmax(Real(1.44269504088896340736) / fabs(Real(temperature)), tiny), 2 / tiny);
    Draw draw = {value_of_key(select.top), rate, one, uniform, top_p, __double2ull_ru(min_p * one)};
    bool by_count = top_k > 0 && top_k < p.shape.width, by_weight = top_p < 1;
    Cut cut = {Row::key(Row::worst), 0};

    // The threads' maxima alone may outweigh what top-p drops, were the whole list as likely as the top.
    f64 unlisted = max(int(cluster.blocks * Threads) - Capacity, 0) * f64(draw.weight(value_of_key(select.least)));
    if (by_count || (by_weight && top_p * unlisted <= (1 - top_p) * Capacity * one)) {
      Key bound = select.lower_bound(by_count ? top_k : likely_nucleus);
      Key listed = max(bound, cut.threshold + 1);  // never a masked token
      bool fits = top_k <= Capacity;
      u64 total = 0;
      if (!by_count) {
        Real lo = value_of_key(listed);
        Sums sums = select
                        .template prefix_sums<u64>([&](Sums &sums, Bits bits, Index) {
                          u64 weight = draw.weight(value(bits));
                          sums += {weight, value(bits) >= lo ? weight : 0};
                        })
                        .total;
        total = sums.first, fits = sums.second >= draw.nucleus(total);
      }
      if (fits) {
        select.collect(listed);
        if (u32 count = select.gather(cluster.rank == 0); count <= Capacity) {
          cluster.arrive();
          if (cluster.rank == 0) draw_from_list(select, draw, count, by_count ? top_k : Capacity, total, out);
          return cluster.wait();
        }
      }
      if (by_count) cut.threshold = select.threshold(top_k, bound);
    }
    if (by_weight) cut = cut_nucleus(select, draw, cut.threshold, p.fraction_bits + 1);
    draw_from_row(select, draw, cut, out);
    cluster.wait();  // for the peers that read this block's shared memory
  }
};

}  // namespace gk
