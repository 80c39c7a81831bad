package attention

import (
	"math"
	"sort"
	"sync"

	"gokern/gokern/internal/cpu"
	"gokern/gokern/internal/cpu/vec"
	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/tensor"
)

// For many keys the backward pass has two rounds, so that no two goroutines add to one number. In the first, a block of rows computes its
// attention again, for the statistics, and then dq. In the second, a step of keys goes through the rows that see it, for dk and dv.
// kernels/attention/backward_job.cuh has the formulas.

var backwardWorkers32, backwardWorkers64 sync.Pool

// statistics are a query's. A probability is exp(score - base) * factor.
type statistics struct{ base, factor, delta float64 }

type backwardPass struct {
	pass
	of         backwardJob
	statistics []statistics // by batch, head and query; nil if rows are weighed whole
}

type backwardWorker[T vec.Float] struct {
	worker[T]
	rows, grads, ds, slopes cpu.Buffer[T]
	sums                    cpu.Tree[T]
}

func (j backwardJob) onCPU(m ops.Memory) error {
	p := &backwardPass{pass: pass{job: j.job, memory: m, factor: m.Float(j.scale), oneMethod: true}, of: j}
	if j.ragged != nil {
		if _, _, err := p.listSequences(); err != nil {
			return err
		}
		for _, v := range []ops.View{j.dq, j.dk, j.dv, j.sinkTerms} {
			if present(v) {
				p.clearRows(&v, 0, v.Shape[lengthAxis])
			}
		}
	}
	if j.out.Type == tensor.Float64 {
		return runBackward[float64](p, &backwardWorkers64)
	}
	return runBackward[float32](p, &backwardWorkers32)
}

func runBackward[T vec.Float](p *backwardPass, workers *sync.Pool) error {
	blocks, queries, keys := p.extent()
	if p.isShort(keys) {
		return runShortBackward[T](p, workers, queries, keys)
	}
	p.statistics = cpu.Make[statistics](p.memory.Scope, p.batch()*p.heads()*p.queries())
	grain := grainProducts / (4 * (min(queries*p.group(), blockRows) + 16) * (min(keys, stepKeys) + 32) * (p.dim() + p.valueDim()))
	err := cpu.Each(p.memory.Scope, workers, blocks, grain, func(w *backwardWorker[T], number int64) {
		b := p.block(number)
		w.takeRows(p, &b)
	})
	if err != nil {
		return err
	}
	count, stepOf := p.keySteps()
	return cpu.Each(p.memory.Scope, workers, count*p.kvHeads(), grain, func(w *backwardWorker[T], number int64) {
		s, lo, hi := stepOf(number / p.kvHeads())
		w.takeKeys(p, block{pass: &p.pass, sequence: s, kvHead: number % p.kvHeads()}, lo, hi)
	})
}

// keySteps cuts each sequence's keys into steps. It returns their number, and what gives each one's keys.
func (p *backwardPass) keySteps() (int64, func(number int64) (s sequence, lo, hi int64)) {
	if p.ragged == nil {
		steps := ops.CeilDiv(p.keys(), stepKeys)
		return p.batch() * steps, func(number int64) (sequence, int64, int64) {
			lo := number % steps * stepKeys
			return p.sequenceOf(number / steps * p.kvHeads() * p.blocksPerHead(p.queries())), lo, min(lo+stepKeys, p.keys())
		}
	}
	firsts := cpu.Make[int64](p.memory.Scope, p.sequences+1)
	for lo, hi := range cpu.Steps(p.memory.Scope, len(p.listed)) {
		for i := lo; i < hi; i++ {
			firsts[i+1] = firsts[i] + ops.CeilDiv(p.listed[i].validKeys, stepKeys)
		}
	}
	return firsts[p.sequences], func(number int64) (sequence, int64, int64) {
		i := sort.Search(len(p.listed), func(i int) bool { return firsts[i+1] > number })
		lo := (number - firsts[i]) * stepKeys
		return p.listed[i], lo, min(lo+stepKeys, p.listed[i].validKeys)
	}
}

func (p *backwardPass) statisticsOf(b *block, row int64) *statistics {
	batch, head, query := b.locate(row)
	return &p.statistics[(batch*p.heads()+head)*p.queries()+query]
}

// gather returns a block's rows of an array.
func (w *backwardWorker[T]) gather(to *cpu.Buffer[T], b *block, v *ops.View) cpu.Matrix {
	width := v.Shape[dimAxis]
	run := to.Take(b.count * width)
	for row := int64(0); row < b.count && width > 0; row++ {
		w.Load(run[row*width:], b.row(v, row))
	}
	return matrixOf(run, b.count, width)
}

// times returns a bᵀ.
func (w *backwardWorker[T]) times(p *backwardPass, a, b cpu.Matrix) []T {
	if b.Rows == 0 {
		return nil
	}
	return w.Multiply(p.memory.Scope, cpu.ChooseMethod(a.Rows, b), a, b)
}

// settle returns a row's statistics, and writes its term of the sinks' gradient. It takes the greatest score, the sum of the
// exponentials below that, and the same sum weighted by dP.
func (w *backwardWorker[T]) settle(p *backwardPass, b *block, row int64, rowMax, rowSum, dot float64) statistics {
	sink := w.sinkOf(b, row)
	s := statistics{base: max(rowMax, sink)}
	rescale, ofSink := math.Exp(rowMax-s.base), sinkWeight(sink, s.base)
	if total := rowSum*rescale + ofSink; total != 0 {
		s.factor, s.delta = 1/total, dot*rescale*p.gain()/total
		if present(p.of.gradLSE) {
			s.delta -= float64(*(*float32)(b.row(&p.of.gradLSE, row).Data))
		}
	}
	if present(p.of.sinkTerms) {
		*(*T)(b.row(&p.of.sinkTerms, row).Data) = T(-ofSink * s.factor * s.delta)
	}
	return s
}

// takeRows computes a block's statistics and dq.
func (w *backwardWorker[T]) takeRows(p *backwardPass, b *block) {
	found, grads := w.attend(b, 0, 1), w.gather(&w.grads, b, &p.of.grad)
	for row := range b.count {
		var dot float64
		for i, x := range found.accOf(row) {
			dot += float64(x) * float64(w.grads[row*grads.Cols+int64(i)])
		}
		*p.statisticsOf(b, row) = w.settle(p, b, row, found.rowMax[row], found.rowSum[row], dot)
	}
	if p.dim() == 0 {
		return
	}
	lo, _ := b.visible(0)
	_, hi := b.visible(b.count - 1)
	w.gather(&w.rows, b, &p.q)
	dq := w.sums.Sum(b.count*p.dim(), max(hi-lo, 0), leafKeys, func(acc []T, first, end int64) {
		for start := lo + first; start < lo+end; start += stepKeys {
			keys := min(stepKeys, lo+end-start)
			_, ds := w.weigh(p, b, grads, start, keys)
			vec.Add(acc, acc, w.times(p, ds, w.rowsOf(b, &p.k, start, keys).Transposed()))
		}
	})
	w.storeRows(p, b, dq)
}

// storeRows scales and writes a block's dq.
func (w *backwardWorker[T]) storeRows(p *backwardPass, b *block, dq []T) {
	vec.Affine(dq, dq, 0, p.factor, 0)
	for row := int64(0); row < b.count && p.dim() > 0; row++ {
		w.Store(b.row(&p.of.dq, row), dq[row*p.dim():])
	}
}

// takeKeys computes dk and dv of the keys [lo, hi), for a block that has no rows yet. It reads no key that no query sees.
func (w *backwardWorker[T]) takeKeys(p *backwardPass, b block, lo, hi int64) {
	first := int64(sort.Search(int(b.queryCount), func(i int) bool { _, end := p.seenBy(&b.sequence, int64(i)); return end > lo }))
	end := int64(sort.Search(int(b.queryCount), func(i int) bool { begin, _ := p.seenBy(&b.sequence, int64(i)); return begin >= hi }))
	split := (hi - lo) * p.dim()
	sums := w.sums.Sum(split+(hi-lo)*p.valueDim(), max(end-first, 0)*p.group(), 8*blockRows, func(acc []T, from, until int64) {
		for ; from < until; from += blockRows {
			b.first, b.count = first*p.group()+from, min(blockRows, until-from)
			start, _ := b.visible(0)
			_, stop := b.visible(b.count - 1)
			if start, stop = max(start, lo), min(stop, hi); start >= stop {
				continue
			}
			w.addToKeys(p, &b, acc[(start-lo)*p.dim():], acc[split+(start-lo)*p.valueDim():], start, stop)
		}
	})
	w.storeKeys(p, &b, sums, lo, hi)
}

// addToKeys adds a block's part to dk and dv of the keys [lo, hi), and returns its dS.
func (w *backwardWorker[T]) addToKeys(p *backwardPass, b *block, dk, dv []T, lo, hi int64) cpu.Matrix {
	q, grads := w.gather(&w.rows, b, &p.q), w.gather(&w.grads, b, &p.of.grad)
	probs, ds := w.weigh(p, b, grads, lo, hi-lo)
	vec.Add(dk[:(hi-lo)*p.dim()], dk, w.times(p, ds.Transposed(), q.Transposed()))
	vec.Add(dv[:(hi-lo)*p.valueDim()], dv, w.times(p, probs.Transposed(), grads.Transposed()))
	return ds
}

// storeKeys writes dk, which it scales, and dv, which follows it.
func (w *backwardWorker[T]) storeKeys(p *backwardPass, b *block, sums []T, lo, hi int64) {
	split := (hi - lo) * p.dim()
	if split > 0 {
		vec.Affine(sums[:split], sums[:split], 0, p.factor, 0)
		w.Store(w.rowsOf(b, &p.of.dk, lo, hi-lo), sums)
	}
	if lo < hi {
		w.Store(w.rowsOf(b, &p.of.dv, lo, hi-lo), sums[split:])
	}
}

// weigh returns P, as dropout leaves it, and dS, for a block's rows and so many keys from start on. The rows of q have been gathered.
func (w *backwardWorker[T]) weigh(p *backwardPass, b *block, grads cpu.Matrix, start, keys int64) (probs, ds cpu.Matrix) {
	allProbs, allDS := w.probs.Take(b.count*keys), w.ds.Take(b.count*keys)
	copy(allProbs, w.score(b, w.rows, w.rowsOf(b, &p.k, start, keys)))
	copy(allDS, w.times(p, grads, w.rowsOf(b, &p.v, start, keys)))
	for row := range b.count {
		lo, hi := b.visible(row)
		lo = min(max(lo-start, 0), keys)
		hi = min(max(hi-start, lo), keys)
		probs, ds := allProbs[row*keys:][:keys], allDS[row*keys:][:keys]
		for _, run := range [][]T{probs, ds} {
			clear(run[:lo])
			clear(run[hi:])
		}
		if lo < hi {
			w.weighRow(p, b, row, start+lo, probs[lo:hi], ds[lo:hi])
		}
	}
	return matrixOf(allProbs, b.count, keys), matrixOf(allDS, b.count, keys)
}

// weighRow turns a row's products with some keys into P, and its dP into dS.
func (w *backwardWorker[T]) weighRow(p *backwardPass, b *block, row, start int64, probs, ds []T) {
	drop(b, row, start, ds)
	scale(b, probs, probs)
	var slopes []T
	if b.capped() {
		softcap := p.memory.Float(p.softcap)
		slopes = w.slopes.Take(int64(len(probs)))
		for i, score := range probs {
			slopes[i] = T(1 - float64(score)/softcap*(float64(score)/softcap))
		}
	}
	w.applyMask(b, row, start, probs)
	var s statistics
	if p.statistics != nil {
		s = *p.statisticsOf(b, row)
		exponentials(probs, s.base)
	} else {
		rowMax := max(float64(vec.Max(probs)), noMax)
		exponentials(probs, rowMax)
		total, _ := vec.Moments(probs, 0)
		s = w.settle(p, b, row, rowMax, total, float64(vec.Dot(probs, ds)))
		s.factor *= math.Exp(rowMax - s.base)
	}
	gain := p.gain()
	vec.Affine(probs, probs, 0, s.factor, 0)
	vec.Affine(ds, ds, 0, gain, -s.delta)
	vec.Mul(ds, ds, probs)
	if b.capped() {
		vec.Mul(ds, ds, slopes)
	}
	if b.drops() {
		drop(b, row, start, probs)
		vec.Affine(probs, probs, 0, gain, 0)
	}
}
