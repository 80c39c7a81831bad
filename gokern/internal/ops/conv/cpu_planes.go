package conv

import (
	"sync"

	"gokern/gokern/internal/cpu"
	"gokern/gokern/internal/cpu/vec"
	"gokern/gokern/internal/ops"
)

const (
	planeOutputs = 16      // of a block, so that it takes whole cache lines when the channels are last
	planePixels  = 2048    // of a block, whose sums stay in the first-level cache
	planeWidth   = 256     // of a block, unless the result has few rows
	maxPlane     = 1 << 16 // elements gathered for one channel
	maxTaps      = 1024    // that are summed one after another
)

// planes computes a convolution whose outputs each read one channel. It gathers a block's pixels of that channel, with
// their margins, into a plane for each remainder of row and column by the strides. A tap then adds one unbroken run of
// a plane to the sums, which have the same margin between their rows.
type planes[T vec.Float] struct {
	*hostJob[T]
	rows, cols                 int64   // of a block
	height, pitch              int64   // of a plane
	outputBlocks, down, across int64   // the blocks in an image
	starts                     []int64 // of each tap's run, in a channel's planes
}

// newPlanes also reports whether the method suits the job.
func newPlanes[T vec.Float](h *hostJob[T]) (*planes[T], bool) {
	filter, result := h.weight.Shape[heightAxis:], h.out.Shape[heightAxis:]
	p := &planes[T]{hostJob: h, cols: min(result[1], max(planeWidth, planePixels/result[0]))}
	p.rows = min(result[0], planePixels/p.cols)
	p.height = p.rows + (filter[0]-1)*h.dilation[0]/h.stride[0]
	p.pitch = p.cols + (filter[1]-1)*h.dilation[1]/h.stride[1]
	if h.weight.Shape[channelAxis] > 1 || (!h.suitsWindows() && (filter.Count() > maxTaps || p.height > maxPlane/p.pitch/h.stride[0]/h.stride[1])) {
		return nil, false
	}
	p.outputBlocks = ops.CeilDiv(h.out.Shape[channelAxis], planeOutputs)
	p.down, p.across = ops.CeilDiv(result[0], p.rows), ops.CeilDiv(result[1], p.cols)
	for tap := range filter.Count() {
		p.starts = append(p.starts, p.place(tap/filter[1]*h.dilation[0], tap%filter[1]*h.dilation[1]))
	}
	return p, true
}

// place returns where a channel's planes hold the pixel that is so far from the block's first.
func (p *planes[T]) place(row, col int64) int64 {
	plane := row%p.stride[0]*p.stride[1] + col%p.stride[1]
	return (plane*p.height+row/p.stride[0])*p.pitch + col/p.stride[1]
}

func (p *planes[T]) run(workers *sync.Pool) error {
	const productsPerCopy = 8
	cost := min(p.out.Shape[channelAxis], planeOutputs) * p.rows * p.cols * (int64(len(p.starts)) + productsPerCopy)
	return cpu.Each(p.memory.Scope, workers, p.out.Shape[batchAxis]*p.down*p.across*p.outputBlocks, grainProducts/cost, p.block)
}

// locate returns a block's first pixel and its size.
func (p *planes[T]) locate(tile int64) (at pixel, rows, cols int64) {
	at = pixel{tile / p.across / p.down, tile / p.across % p.down * p.rows, tile % p.across * p.cols}
	return at, min(p.rows, p.out.Shape[heightAxis]-at.row), min(p.cols, p.out.Shape[widthAxis]-at.col)
}

// gatherPlanes returns a block's planes, in a row for each of some channels.
func (p *planes[T]) gatherPlanes(w *hostWorker[T], channel, channels int64, at pixel, rows int64) cpu.Matrix {
	gathered := w.blank(p.x.Type, channels, p.stride[0]*p.stride[1]*p.height*p.pitch)
	for row := range (p.height - p.rows + rows) * p.stride[0] {
		for col := range p.stride[1] {
			from := pixel{at.image, at.row*p.stride[0] - p.padding[0] + row, at.col*p.stride[1] - p.padding[1] + col}
			p.gather(gathered.Part(0, p.place(row, col), gathered.Rows, p.pitch), channel, from)
		}
	}
	return gathered
}

func (p *planes[T]) block(w *hostWorker[T], number int64) {
	at, rows, cols := p.locate(number / p.outputBlocks)
	output := number % p.outputBlocks * planeOutputs
	outputs, multiplier := min(planeOutputs, p.out.Shape[channelAxis]-output), p.out.Shape[channelAxis]/p.groups
	channel := output / multiplier
	gathered := p.gatherPlanes(w, channel, (output+outputs-1)/multiplier+1-channel, at, rows)
	length := (rows-1)*p.pitch + cols
	totals, ones := w.totals.Zeros(outputs*length), w.ones.Take(length)
	for i := range ones {
		ones[i] = 1
	}
	for i := range outputs {
		own := gathered.Part((output+i)/multiplier-channel, 0, 1, gathered.Cols)
		p.addTaps(totals[i*length:][:length], w.Read(w.converted.Take(own.Cols), own), ones, output+i)
	}
	result := w.rounded(totals, p.out.Type, outputs, length)
	for row := range rows {
		p.scatter(result.Part(0, row*p.pitch, outputs, cols), output, pixel{at.image, at.row + row, at.col})
	}
}

// addTaps adds an output's terms to its sums, and then its bias, as a last tap over ones.
func (p *planes[T]) addTaps(sums, gathered, ones []T, output int64) {
	taps := len(p.starts)
	filter := p.filters[int(output)*taps:]
	for first := 0; first <= taps; first += vec.ScaledRuns {
		var runs [vec.ScaledRuns][]T
		var factors [vec.ScaledRuns]T
		for i := range runs {
			runs[i] = ones
			if tap := first + i; tap < taps {
				runs[i], factors[i] = gathered[p.starts[tap]:], filter[tap]
			} else if tap == taps {
				factors[i] = p.biases[output]
			}
		}
		vec.AddScaled(sums, runs, factors)
	}
}
