package conv

import (
	"sync"
	"unsafe"

	"gokern/gokern/internal/cpu"
	"gokern/gokern/internal/cpu/vec"
	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/ops/elementwise"
	"gokern/gokern/internal/tensor"
)

func (j backward) onCPU(m ops.Memory) error {
	for i := int64(0); j.xGrad.Present() && i < j.stride[0]*j.stride[1]; i++ {
		phase, reached := j.phase([2]int64{i / j.stride[1], i % j.stride[1]})
		if phase.out.Count() == 0 {
			continue
		}
		task := phase.onCPU
		if !reached {
			task = elementwise.ZeroOnCPU(phase.out)
		}
		if err := task(m); err != nil {
			return err
		}
	}
	switch {
	case !j.weightGrad.Present() && !j.biasGrad.Present():
		return nil
	case j.x.Type == tensor.Float64:
		return filterGradient[float64](j, m, &workers64)
	}
	return filterGradient[float32](j, m, &workers32)
}

// filterTasks is about how many tasks share the filter's gradient, whatever the number of cores.
const filterTasks = 128

// filterGradient gathers blocks of x as the forward pass does, and lays the result's gradient out like that pass's sums. A tap
// is then a dot product of two unbroken runs. A task sums some channels over a share of the blocks, in float64.
func filterGradient[T vec.Float](j backward, m ops.Memory, workers *sync.Pool) error {
	p, _ := newPlanes(&hostJob[T]{job: j.job, memory: m}) // any filter and stride that has a gradient here suits
	tiles, terms := j.out.Shape[batchAxis]*p.down*p.across, j.taps()+1
	shares, size := min(ops.CeilDiv(filterTasks, p.outputBlocks), tiles), j.groups*terms
	sums := cpu.Make[float64](m.Scope, shares*size)
	cost := tiles / shares * min(j.groups, planeOutputs) * p.rows * p.cols * terms
	err := cpu.Each(m.Scope, workers, shares*p.outputBlocks, grainProducts/cost, func(w *hostWorker[T], number int64) {
		share, channel := number/p.outputBlocks, number%p.outputBlocks*planeOutputs
		for tile := share; tile < tiles; tile += shares {
			m.Scope.Check()
			p.addProducts(w, sums[share*size+channel*terms:], tile, channel, j.weightGrad.Present())
		}
	})
	for share := int64(1); share < shares; share++ {
		vec.Add(sums[:size], sums[:size], sums[share*size:][:size])
	}
	for i, to := range []ops.View{j.weightGrad, j.biasGrad} {
		if err == nil && to.Present() {
			from := cpu.Array{Data: unsafe.Pointer(&sums[int64(i)*j.taps()]), Layout: tensor.Dense(tensor.Float64, to.Shape, nil)}
			from.Strides[0] = terms * from.Type.Size()
			err = cpu.Convert(m.Array(to), from)
		}
	}
	return err
}

// addProducts adds a block's part to the sums of its channels' taps, each followed by that of its bias.
func (p *planes[T]) addProducts(w *hostWorker[T], sums []float64, tile, channel int64, withTaps bool) {
	at, rows, cols := p.locate(tile)
	channels, length, taps := min(planeOutputs, p.groups-channel), (rows-1)*p.pitch+cols, len(p.starts)
	grads := matrixOf(w.totals.Zeros(channels*length), p.out.Type, channels, length)
	grads.Part(0, 0, channels, cols).SetEach(p.pixelsOf(&p.out, channel, channels, at, 1, cols), rows, p.pitch*grads.Col, p.out.Strides[heightAxis])
	gathered := p.gatherPlanes(w, channel, channels, at, rows)
	for i := range channels {
		own, grad := sums[int(i)*(taps+1):], w.Read(w.ones.Take(length), grads.Part(i, 0, 1, length))
		x := w.Read(w.converted.Take(gathered.Cols), gathered.Part(i, 0, 1, gathered.Cols))
		for tap := 0; withTaps && tap < taps; tap++ {
			own[tap] += float64(vec.Dot(grad, x[p.starts[tap]:][:length]))
		}
		sum, _ := vec.Moments(grad, 0)
		own[taps] += sum
	}
}
