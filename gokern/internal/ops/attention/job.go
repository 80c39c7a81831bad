package attention

import (
	"math"

	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/tensor"
)

// The axes of q, k, v and the result.
const (
	batchAxis = iota
	headAxis
	lengthAxis
	dimAxis
	rank
)

// alignment says where query i stands among the keys. It sees those up to its position.
type alignment int64

const (
	everyKey    alignment = iota
	bottomRight           // at i + valid keys - queries
	topLeft               // at i
)

// job is a checked call. Of its lengths, only the keys and q's head size may be zero.
type job struct {
	out, q, k, v ops.View // (batch, heads, length, dim); k and v have the KV heads
	mask         ops.View // broadcast to (batch, heads, queries, keys); Type Invalid if absent
	lengths      ops.View // (batch), int32 or int64; Type Invalid if absent
	causal       alignment
	window       int64    // 0 for none; no more than the longer of the two lengths
	scale        ops.Arg  // a number
	softcap      ops.Arg  // a number, or None
	sinks        ops.View // (heads); Type Invalid if absent
	lse          ops.View // (batch, heads, queries, 1); likewise
	dropout      ops.Arg  // a number, or None
	seed         ops.View // (1), if there is dropout
	precision    ops.Precision
	*ragged      // nil for a dense batch
}

// job takes the results, or none for a job that is only measured.
func (c call) job(out []ops.View) job {
	j := job{q: c.q.View, k: c.k.View, v: c.v.View, scale: c.scale, softcap: c.softcap, sinks: c.sinks.View, ragged: c.ragged}
	j.dropout, j.seed, j.precision = c.dropout, c.seed.View, ops.PrecisionOf(c.precision, c.q.Type)
	if out != nil {
		j.out = out[0]
	}
	if len(out) > 1 && present(out[1]) {
		j.lse = out[1].WithAxis(dimAxis)
	}
	j.causal, _ = c.alignment()
	if c.mask.Kind == ops.Array {
		j.mask = c.mask.With(c.mask.BroadcastTo(c.perQuery(j.keys())))
	}
	if c.lengths.Kind == ops.Array {
		j.lengths = c.lengths.View
	}
	if c.window.Kind == ops.Int {
		j.window = min(c.window.Int, max(j.queries(), j.keys()))
	}
	if c.scale.Kind == ops.None {
		j.scale = ops.Constant(1 / math.Sqrt(float64(max(j.dim(), 1))))
	}
	return j
}

// The CPU asks these for each row, so they take a pointer: a job is too large to copy.

func (j *job) batch() int64    { return j.q.Shape[batchAxis] }
func (j *job) heads() int64    { return j.q.Shape[headAxis] }
func (j *job) kvHeads() int64  { return j.k.Shape[headAxis] }
func (j *job) queries() int64  { return j.q.Shape[lengthAxis] }
func (j *job) dim() int64      { return j.q.Shape[dimAxis] }
func (j *job) valueDim() int64 { return j.v.Shape[dimAxis] }

// keys returns the most that a sequence can have.
func (j *job) keys() int64 {
	if j.paged() {
		return j.pageSize() * min(j.table.Shape[1], math.MaxInt64/4/max(j.pageSize(), 1))
	}
	return j.k.Shape[lengthAxis]
}

func (j *job) fp8() bool { return j.k.Type.IsFloat8() }

func (j *job) capped() bool { return j.softcap.IsNumber() }

func (j job) flops() int64 {
	return 2 * j.batch() * j.heads() * j.visiblePairs() * (j.dim() + j.valueDim())
}

// group returns how many query heads share one head of k and v.
func (j *job) group() int64 { return j.heads() / j.kvHeads() }

func present(v ops.View) bool { return v.Type != tensor.Invalid }

// position returns where a causal query stands, in a sequence with so many queries and valid keys.
func (j *job) position(query, queries, valid int64) int64 {
	if j.causal == bottomRight {
		return query + valid - queries
	}
	return query
}

// visiblePairs counts the scores of one head that causal and window leave, if every key is valid.
func (j job) visiblePairs() int64 {
	queries, keys := j.queries(), j.keys()
	if j.causal == everyKey {
		return queries * keys
	}
	// The sum of min(x, keys) for x from 0 to n - 1.
	ramp := func(n int64) int64 {
		rising := min(max(n, 0), keys)
		return rising*(rising-1)/2 + max(n-keys, 0)*keys
	}
	end := j.position(0, queries, keys) + 1
	pairs := ramp(end+queries) - ramp(end)
	if j.window > 0 {
		pairs -= ramp(end-j.window+queries) - ramp(end-j.window)
	}
	return pairs
}

// split lets the batch be cut, and the heads and queries unless a chunk would not know which keys are its own.
func (j job) split(maskRank int, withLSE bool) ops.Split {
	keeps := []int{dimAxis}
	kv := []int{batchAxis, headAxis, ops.Uncut, ops.Uncut}
	if j.kvHeads() != 1 && j.kvHeads() != j.heads() {
		keeps, kv[headAxis] = append(keeps, headAxis), ops.Uncut
	}
	if j.causal != everyKey {
		keeps = append(keeps, lengthAxis)
	}
	rows := []int{batchAxis, headAxis, lengthAxis, ops.Uncut}
	split := ops.Split{Follows: [][]int{rows, kv, kv, rows[rank-maskRank:], {batchAxis}, nil, nil, nil, nil, {headAxis}, nil, nil, nil, nil}, Keeps: keeps}
	if withLSE {
		split.Results = [][]int{rows[:dimAxis]}
	}
	return split
}
