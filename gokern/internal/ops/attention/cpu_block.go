package attention

import (
	"math"
	"slices"
	"unsafe"

	"gokern/gokern/internal/cpu"
	"gokern/gokern/internal/cpu/vec"
	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/tensor"
)

// noMax is the maximum of no scores. Being finite, it lets scores of -Inf weigh zero, and not NaN.
const noMax = -math.MaxFloat64

// Adding flush in float64, and taking it away, rounds a probability to a multiple of 2⁻¹¹². Subnormal ones would make the
// product with v several times slower.
const flush = 0x1p-60

// partial is a block's attention over some of its keys. A key's probability is exp(score - rowMax).
type partial[T vec.Float] struct {
	rowMax, rowSum []float64 // the greatest score, and the sum of the probabilities
	acc            []T       // of the weighted values, row after row
}

func (p partial[T]) clone() partial[T] {
	return partial[T]{slices.Clone(p.rowMax), slices.Clone(p.rowSum), slices.Clone(p.acc)}
}

func (p partial[T]) accOf(row int64) []T {
	width := int64(len(p.acc) / len(p.rowMax))
	return p.acc[row*width:][:width]
}

// raiseMax makes a row's maximum at least the given one, and rescales the row.
func (p partial[T]) raiseMax(row int64, newMax float64) {
	if p.rowMax[row] == noMax && p.rowSum[row] == 0 { // it has nothing to rescale yet
		p.rowMax[row] = max(newMax, noMax)
	} else if newMax > p.rowMax[row] {
		factor := math.Exp(p.rowMax[row] - newMax)
		vec.Affine(p.accOf(row), p.accOf(row), 0, factor, 0)
		p.rowMax[row], p.rowSum[row] = newMax, p.rowSum[row]*factor
	}
}

// merge adds the keys of another, which it changes too.
func (p partial[T]) merge(other partial[T]) {
	for row := range int64(len(p.rowMax)) {
		p.raiseMax(row, other.rowMax[row])
		other.raiseMax(row, p.rowMax[row])
	}
	vec.Add(p.rowSum, p.rowSum, other.rowSum)
	vec.Add(p.acc, p.acc, other.acc)
}

// slot is the memory of a partial.
type slot[T vec.Float] struct {
	rowMax, rowSum cpu.Buffer[float64]
	acc            cpu.Buffer[T]
}

func (s *slot[T]) of(b *block) partial[T] {
	return partial[T]{s.rowMax.Take(b.count), s.rowSum.Take(b.count), s.acc.Take(b.count * b.valueDim())}
}

// worker is one goroutine's memory, which grows only with the logarithm of the lengths.
type worker[T vec.Float] struct {
	cpu.Multiplier[T]
	q, probs, mask, gathered cpu.Buffer[T]
	scores                   cpu.Tree[T]
	slots                    []slot[T]
	numbers                  [2][blockRows]float64
}

// attend takes a block through one of so many splits of its keys. It reads none that no row sees. The result lasts until
// the next call.
func (w *worker[T]) attend(b *block, split, splits int64) partial[T] {
	lo, _ := b.visible(0)
	_, hi := b.visible(b.count - 1)
	lo, hi = lo+(hi-lo)*split/splits, lo+(hi-lo)*(split+1)/splits
	cpu.Fold(max(ops.CeilDiv(hi-lo, leafKeys), 1), func(i int, leaf int64) {
		if i == len(w.slots) {
			w.slots = append(w.slots, slot[T]{})
		}
		w.attendLeaf(b, w.slots[i].of(b), lo+leaf*leafKeys, min(lo+(leaf+1)*leafKeys, hi))
	}, func(i int) {
		w.slots[i].of(b).merge(w.slots[i+1].of(b))
	})
	return w.slots[0].of(b)
}

// attendLeaf sets p to a block's attention over the keys [lo, hi).
func (w *worker[T]) attendLeaf(b *block, p partial[T], lo, hi int64) {
	for row := range p.rowMax {
		p.rowMax[row], p.rowSum[row] = noMax, 0
	}
	clear(p.acc)
	q := w.queries(b, 0)
	for start := lo; start < hi; start += stepKeys {
		keys := min(stepKeys, hi-start)
		scores := w.score(b, q, w.rowsOf(b, &b.k, start, keys))
		probs, height := w.probs.Take(b.count*keys), int64(1)
		if keys <= vec.ShortRow {
			height = b.count
		}
		for row := int64(0); row < b.count; row += height {
			w.softmaxStep(b, p, row, height, start, probs[row*keys:][:height*keys], scores[row*keys:])
		}
		vec.Add(p.acc, p.acc, w.product(b, probs, w.rowsOf(b, &b.v, start, keys).Transposed(), b.v.Strides[b.axis]))
	}
}

// queries returns a slice of the head of each of a block's rows.
func (w *worker[T]) queries(b *block, first int64) []T {
	width := min(widestHead, b.dim()-first)
	q := w.q.Take(b.count * width)
	for row := int64(0); row < b.count && width > 0; {
		rows := b.rowsFrom(&b.q, row)
		w.Load(q[row*width:], rows.Part(0, first, rows.Rows, width))
		row += rows.Rows
	}
	return q
}

// score returns the products of a block's queries with some keys. q serves if it holds the whole head.
func (w *worker[T]) score(b *block, q []T, keys cpu.Matrix) []T {
	if b.dim() <= widestHead {
		return w.product(b, q, keys, b.k.Strides[b.axis])
	}
	return w.scores.Sum(b.count*keys.Rows, b.dim(), widestHead, func(acc []T, lo, hi int64) {
		copy(acc, w.product(b, w.queries(b, lo), keys.Part(0, lo, keys.Rows, hi-lo), 0))
	})
}

// product returns a mᵀ, where a is a run with a row for each of the block's. Each KV head's m lies next bytes after the last.
func (w *worker[T]) product(b *block, a []T, m cpu.Matrix, next int64) []T {
	method := cpu.ChooseForBlock(b.count/(1+b.more), m)
	if b.oneMethod {
		method = cpu.ByMicrokernel
	}
	return w.MultiplyEach(b.memory.Scope, method, matrixOf(a, b.count, m.Cols), m, 1+b.more, next)
}

func matrixOf[T vec.Float](run []T, rows, cols int64) cpu.Matrix {
	t := vec.TypeOf[T]()
	span := cpu.Span{Data: unsafe.Pointer(unsafe.SliceData(run)), Row: cols * t.Size(), Col: t.Size()}
	return cpu.Matrix{Span: span, Type: t, Rows: rows, Cols: cols}
}

// softmaxStep sets some rows' probabilities for the keys from start on, from their products with the queries. Those of
// the keys that a row does not see are zero.
func (w *worker[T]) softmaxStep(b *block, p partial[T], first, rows, start int64, probs, products []T) {
	keys := int64(len(probs)) / rows
	seen := func(row int64) (lo, hi int64) {
		lo, hi = b.visible(row)
		return min(max(lo-start, 0), keys), min(max(hi-start, 0), keys)
	}
	if rows == 1 { // it need take only its own keys
		lo, hi := seen(first)
		clear(probs[:lo])
		if clear(probs[hi:]); lo >= hi {
			return
		}
		start, keys, probs, products = start+lo, hi-lo, probs[lo:hi], products[lo:]
	}
	scale(b, probs, products)
	for row := int64(0); row < rows && (present(b.mask) || b.causal != everyKey); row++ {
		scores := probs[row*keys:][:keys]
		lo, hi := seen(first + row)
		if lo < hi {
			w.applyMask(b, first+row, start+lo, scores[lo:hi])
		}
		hide(scores[:lo])
		hide(scores[hi:])
	}
	numbers, unused := w.numbers[0][:rows], w.numbers[1][:]
	vec.MaxOfRows(numbers, probs, int(keys))
	for row, most := range numbers {
		p.raiseMax(first+int64(row), most)
	}
	vec.AffineRows(probs, probs, int(keys), p.rowMax[first:], nil, nil)
	exponentiate(probs)
	vec.MomentsOfRows(numbers, unused, probs, int(keys), nil)
	for row, total := range numbers {
		p.rowSum[first+int64(row)] += total
	}
	for row := int64(0); row < rows && b.drops(); row++ {
		lo, hi := seen(first + row)
		drop(b, first+row, start+lo, probs[row*keys:][lo:hi])
	}
}

func hide[T vec.Float](scores []T) {
	for i := range scores {
		scores[i] = T(math.Inf(-1))
	}
}

// scale applies the scale and any softcap.
func scale[T vec.Float](b *block, scores, products []T) {
	vec.Affine(scores, products, 0, b.factor*b.cacheScale(0), 0)
	if b.capped() {
		softcap := b.memory.Float(b.softcap)
		for i, score := range scores {
			scores[i] = T(softcap * math.Tanh(float64(score)/softcap))
		}
	}
}

// exponentials turns each score into exp(score - base).
func exponentials[T vec.Float](scores []T, base float64) {
	vec.Affine(scores, scores, base, 1, 0)
	exponentiate(scores)
}

func exponentiate[T vec.Float](scores []T) {
	vec.Exp(scores, scores)
	if vec.TypeOf[T]() == tensor.Float32 {
		vec.Affine(scores, scores, -flush, 1, -flush)
	}
}

// applyMask takes a row's scores for the keys from start on.
func (w *worker[T]) applyMask(b *block, row, start int64, scores []T) {
	if !present(b.mask) {
		return
	}
	mask := b.row(&b.mask, row).Part(0, start, 1, int64(len(scores)))
	if mask.Type != tensor.Bool {
		vec.Add(scores, scores, w.Read(w.mask.Take(mask.Cols), mask))
		return
	}
	masked := T(math.Inf(-1))
	for i, score := range scores {
		choices := [2]T{masked, score} // a branch would be mispredicted
		scores[i] = choices[min(*(*uint8)(mask.At(0, int64(i))), 1)]
	}
}

// sinkOf returns a row's, or -Inf.
func (w *worker[T]) sinkOf(b *block, row int64) float64 {
	if !present(b.sinks) {
		return math.Inf(-1)
	}
	at := b.memory.Address(b.sinks.Moved(b.headOf(row) * b.sinks.Strides[0]))
	return float64(w.Load(w.mask.Take(1), cpu.Matrix{Span: cpu.Span{Data: at}, Type: b.sinks.Type, Rows: 1, Cols: 1})[0])
}

// sinkWeight returns exp(sink - top), where both may be infinite.
func sinkWeight(sink, top float64) float64 {
	if sink == top {
		return 1
	}
	return math.Exp(sink - top)
}

// finish writes a block's rows of the results.
func (w *worker[T]) finish(b *block, p partial[T]) {
	factors, gain := w.numbers[0][:], b.gain()*b.cacheScale(1)
	for row, total := range p.rowSum {
		sink := w.sinkOf(b, int64(row))
		if present(b.lse) {
			top := max(p.rowMax[row], sink)
			*(*float32)(b.row(&b.lse, int64(row)).Data) = float32(top + math.Log(total*math.Exp(p.rowMax[row]-top)+sinkWeight(sink, top)))
		}
		switch {
		case total == 0:
			clear(p.accOf(int64(row)))
			factors[row] = 0
		case present(b.sinks):
			factors[row] = gain / (total + math.Exp(sink-p.rowMax[row]))
		default:
			factors[row] = gain / total
		}
	}
	width := b.valueDim()
	vec.AffineRows(p.acc, p.acc, int(width), nil, factors, nil)
	for row := int64(0); row < b.count; {
		rows := b.rowsFrom(&b.out, row)
		w.Store(rows, p.acc[row*width:])
		row += rows.Rows
	}
}
