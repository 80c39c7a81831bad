package loss

import (
	"math"
	"slices"
	"sync"

	"gokern/gokern/internal/cpu"
	"gokern/gokern/internal/cpu/vec"
	"gokern/gokern/internal/ops"
)

// A goroutine takes a band of neighbouring rows, a piece of their columns at a time. Where a row is cut depends on its length
// alone.
const (
	pieceCols     = 2048
	pieceElements = 2048
	bandRows      = 128
	stridedRows   = 16 // of a band whose rows are interleaved in memory, so that it takes whole cache lines
)

// rowWorker computes in float64, whatever the type.
type rowWorker struct {
	cpu.Converter[float64]
	read, capped, exps cpu.Buffer[float64]

	// For each row: the greatest logit, the sum of exp(logit - top), that of the logits, and the target's.
	tops, sums, totals, ofTargets [bandRows]float64
	spare                         [3][bandRows]float64
}

var rowWorkers sync.Pool

// band is some rows' work. A softcap of zero is none, a gradient without columns is not wanted, and grads may be nil.
type band struct {
	logits, gradient           cpu.Matrix
	targets                    []int64
	grads, losses              []float64
	ignoreIndex                int64
	factor, smoothing, softcap float64
}

func (h *onCPU) rows(r rows) {
	targets, grads, losses := values[int64](h, r.target), values[float64](h, r.grad), cpu.Make[float64](h.m.Scope, r.target.Count())
	common := band{factor: r.scale, ignoreIndex: r.ignoreIndex}
	if r.count.Present() {
		common.factor /= float64(h.counted)
	}
	if r.smoothing.Kind != ops.None {
		common.smoothing = h.m.Float(r.smoothing)
	}
	if r.softcap.Kind != ops.None {
		common.softcap = h.m.Float(r.softcap)
	}
	logits, gradient := r.logits.WithAxis(0), r.gradient.Or(r.logits).WithAxis(0)
	last := logits.Rank() - 1
	length, classes := max(logits.Shape[last-1], 1), max(logits.Shape[last], 1)
	height := min(pieceElements/min(classes, pieceCols), bandRows)
	if row, col := logits.Strides[last-1], logits.Strides[last]; max(row, -row) < max(col, -col) {
		height = ops.RoundUp(height, stridedRows)
	} else if classes > pieceCols {
		height = 1
	}
	down := ops.CeilDiv(length, height)
	h.do(func(m ops.Memory) error {
		return cpu.Each(m.Scope, &rowWorkers, int64(len(targets))/length*down, ops.CeilDiv(8*pieceElements, height*classes), func(w *rowWorker, i int64) {
			own, matrix, top := common, i/down, i%down*height
			own.logits = m.Matrix(logits, matrix).Part(top, 0, height, classes)
			lo, hi := matrix*length+top, matrix*length+top+own.logits.Rows
			if own.targets, own.losses = targets[lo:hi], losses[lo:hi]; grads != nil {
				own.grads = grads[lo:hi]
			}
			if r.gradient.Present() {
				own.gradient = m.Matrix(gradient, matrix).Part(top, 0, height, classes)
			}
			w.findLosses(m.Scope, &own)
			w.writeGradient(m.Scope, &own)
		})
	})
	if r.losses.Present() {
		move(h, r.losses, losses, true)
	}
}

// piece returns the capped logits from column lo on, as much room beside them, and their width.
func (w *rowWorker) piece(b *band, lo int64) (z, room []float64, cols int) {
	from := b.logits.Part(0, lo, bandRows, pieceCols)
	if z = w.Read(w.read.Take(from.Rows*from.Cols), from); b.softcap != 0 {
		capped := w.capped.Take(int64(len(z)))
		for i, logit := range z {
			capped[i] = b.softcap * math.Tanh(logit/b.softcap)
		}
		z = capped
	}
	return z, w.exps.Take(int64(len(z))), int(from.Cols)
}

// counts reports whether any of the rows is not ignored.
func (b *band) counts() bool {
	return slices.ContainsFunc(b.targets, func(target int64) bool { return target != b.ignoreIndex })
}

// sumRows adds long rows pairwise, which is faster than their compensated moments.
func sumRows(sums, spare, a []float64, cols int) {
	if cols <= vec.ShortRow {
		vec.MomentsOfRows(sums, spare, a, cols, nil)
		return
	}
	for row := range sums {
		sums[row] = vec.Sum(a[row*cols:][:cols])
	}
}

func (w *rowWorker) findLosses(s *cpu.Scope, b *band) {
	if !b.counts() {
		return
	}
	n := len(b.targets)
	raised, parts, unused := w.spare[0][:n], w.spare[1][:n], w.spare[2][:n]
	for row := range n {
		w.tops[row], w.sums[row], w.totals[row] = -math.MaxFloat64, 0, 0
	}
	for lo := int64(0); lo < b.logits.Cols; lo += pieceCols {
		s.Check()
		z, exps, cols := w.piece(b, lo)
		vec.MaxOfRows(raised, z, cols)
		for row, target := range b.targets {
			if i := target - lo; i >= 0 && i < int64(cols) {
				w.ofTargets[row] = z[row*cols+int(i)]
			}
			if raised[row] > w.tops[row] {
				if lo > 0 {
					w.sums[row] *= math.Exp(w.tops[row] - raised[row])
				}
				w.tops[row] = raised[row]
			}
		}
		vec.AffineRows(exps, z, cols, w.tops[:], nil, nil)
		vec.Exp(exps, exps)
		sumRows(parts, unused, exps, cols)
		if vec.Add(w.sums[:n], w.sums[:], parts); b.smoothing != 0 {
			sumRows(parts, unused, z, cols)
			vec.Add(w.totals[:n], w.totals[:], parts)
		}
	}
	vec.Log(parts, w.sums[:])
	for row, target := range b.targets {
		loss := w.tops[row] - w.ofTargets[row]
		if b.smoothing != 0 {
			loss = (1-b.smoothing)*loss + b.smoothing*(w.tops[row]-w.totals[row]/float64(b.logits.Cols))
		}
		if target != b.ignoreIndex {
			b.losses[row] = loss + parts[row]
		}
	}
}

// writeGradient follows findLosses.
func (w *rowWorker) writeGradient(s *cpu.Scope, b *band) {
	factors, scales, offsets, counts := &w.spare[0], &w.spare[1], &w.spare[2], b.counts()
	for row := 0; row < len(b.targets) && b.gradient.Cols > 0; row++ {
		if factors[row] = b.factor; b.grads != nil {
			factors[row] *= b.grads[row]
		}
		scales[row], offsets[row] = factors[row]/w.sums[row], -factors[row]*b.smoothing/float64(b.logits.Cols)
	}
	for lo := int64(0); lo < b.gradient.Cols; lo += pieceCols {
		s.Check()
		to := b.gradient.Part(0, lo, bandRows, pieceCols)
		if !counts {
			w.Store(to, w.exps.Zeros(to.Rows*to.Cols))
			continue
		}
		z, found, cols := w.piece(b, lo)
		vec.AffineRows(found, z, cols, w.tops[:], nil, nil)
		vec.Exp(found, found)
		vec.AffineRows(found, found, cols, nil, scales[:], offsets[:])
		for row, target := range b.targets {
			own, logits := found[row*cols:][:cols], z[row*cols:]
			if i := target - lo; i >= 0 && i < int64(cols) {
				own[i] -= factors[row] * (1 - b.smoothing)
			}
			for i := 0; b.softcap != 0 && i < cols; i++ {
				own[i] *= 1 - (logits[i]/b.softcap)*(logits[i]/b.softcap)
			}
			if target == b.ignoreIndex {
				clear(own)
			}
		}
		w.Store(to, found)
	}
}
