package conv

import (
	"slices"
	"sync"

	"gokern/gokern/internal/cpu"
	"gokern/gokern/internal/cpu/vec"
	"gokern/gokern/internal/ops"
)

const (
	planeOutputs  = 16      // of a block, so that it takes whole cache lines when the channels are last
	planeChannels = 16      // gathered at once, likewise
	planePixels   = 2048    // of a block, whose sums stay in the first-level cache
	planeWidth    = 256     // of a block, unless the result has few rows
	maxPlane      = 1 << 16 // elements gathered for one channel
	maxTerms      = 1 << 16 // in chains that are added one after another
)

// planes computes a convolution whose groups have one channel or few outputs. It gathers a block's pixels of a channel, with
// their margins, into a plane for each remainder of row and column by the strides. A tap then adds one unbroken run of
// a plane to the sums, which have the same margin between their rows.
type planes[T vec.Float] struct {
	*hostJob[T]
	rows, cols                 int64   // of a block
	height, pitch              int64   // of a plane
	outputBlocks, down, across int64   // the blocks in an image
	starts                     []int64 // of each tap's run, in the planes of a group's channels that are gathered at once
	phases                     []pixel // the remainders that the taps have, whose planes alone are filled
	lastStart                  int64   // the largest of the first channel's
}

// newPlanes also reports whether the method suits the job.
func newPlanes[T vec.Float](h *hostJob[T]) (*planes[T], bool) {
	filter, result := h.weight.Shape[heightAxis:], h.out.Shape[heightAxis:]
	p := &planes[T]{hostJob: h, cols: min(result[1], max(planeWidth, planePixels/result[0]))}
	p.rows = min(result[0], planePixels/p.cols)
	p.height = p.rows + (filter[0]-1)*h.dilation[0]/h.stride[0]
	p.pitch = p.cols + (filter[1]-1)*h.dilation[1]/h.stride[1]
	if !h.suitsWindows() && p.height > maxPlane/p.pitch/h.stride[0]/h.stride[1] {
		return nil, false
	}
	// A matrix product is faster once it has enough outputs to repay gathering each pixel for each tap, or if the runs
	// would be mostly margins.
	channels, run := h.weight.Shape[channelAxis], ops.RoundUp(p.rows*p.pitch, vec.TapBytes/vec.TypeOf[T]().Size())
	narrow := p.cols < 16 // rows that are stored a few outputs at a time then cost more than their sums
	most, size := int64(24), h.x.Type.Size()
	if inRuns := (h.stride[1]*h.x.Strides[widthAxis] == size && result[1] >= narrowRow) || (h.x.Strides[channelAxis] == size && channels >= vec.Square); !inRuns && h.terms() >= 64 {
		most *= 2 // im2col would gather its elements singly
	}
	if h.x.Strides[channelAxis] == size && channels >= 32 && (h.taps() <= h.stride[0]*h.stride[1] || p.rows*p.cols < 64) {
		most = 0 // transposing the channels would not be repaid
	}
	if h.terms() > maxTerms || ((channels > 1 || (narrow && h.outputs() > 1)) && (h.taps() == 1 || h.outputs()*run > most*p.rows*p.cols)) {
		return nil, false
	}
	p.outputBlocks = ops.CeilDiv(h.out.Shape[channelAxis], planeOutputs)
	p.down, p.across = ops.CeilDiv(result[0], p.rows), ops.CeilDiv(result[1], p.cols)
	seen := map[pixel]bool{}
	for tap := range filter.Count() {
		at := h.tapAt(tap)
		p.starts = append(p.starts, p.place(at.row, at.col))
		if phase := (pixel{row: at.row % h.stride[0], col: at.col % h.stride[1]}); !seen[phase] {
			p.phases, seen[phase] = append(p.phases, phase), true
		}
	}
	p.lastStart = slices.Max(p.starts)
	for i := range (min(channels, planeChannels) - 1) * h.taps() {
		p.starts = append(p.starts, p.starts[i]+p.channelPitch())
	}
	return p, true
}

// channelPitch returns the length of a channel's planes, with room for the last run to overshoot.
func (p *planes[T]) channelPitch() int64 {
	return p.stride[0]*p.stride[1]*p.height*p.pitch + vec.TapBytes/vec.TypeOf[T]().Size()
}

// place returns where a channel's planes hold the pixel that is so far from the block's first.
func (p *planes[T]) place(row, col int64) int64 {
	plane := row%p.stride[0]*p.stride[1] + col%p.stride[1]
	return (plane*p.height+row/p.stride[0])*p.pitch + col/p.stride[1]
}

func (p *planes[T]) run(workers *sync.Pool) error {
	const productsPerCopy = 8
	cost := min(p.out.Shape[channelAxis], planeOutputs) * p.rows * p.cols * (p.terms() + productsPerCopy)
	return cpu.Each(p.memory.Scope, workers, p.out.Shape[batchAxis]*p.down*p.across*p.outputBlocks, grainProducts/cost, p.block)
}

// locate returns a block's first pixel and its size.
func (p *planes[T]) locate(tile int64) (at pixel, rows, cols int64) {
	at = pixel{tile / p.across / p.down, tile / p.across % p.down * p.rows, tile % p.across * p.cols}
	return at, min(p.rows, p.out.Shape[heightAxis]-at.row), min(p.cols, p.out.Shape[widthAxis]-at.col)
}

// gatherPlanes returns a block's planes, in a row for each of some channels.
func (p *planes[T]) gatherPlanes(w *hostWorker[T], channel, channels int64, at pixel, rows int64) cpu.Matrix {
	gathered := w.blank(p.x.Type, channels, p.channelPitch())
	corner := p.windowOf(at)
	for _, phase := range p.phases {
		from := pixel{at.image, corner.row + phase.row, corner.col + phase.col}
		p.gather(gathered.Part(0, p.place(phase.row, phase.col), gathered.Rows, p.pitch), channel, from, p.height-p.rows+rows, p.pitch)
	}
	return gathered
}

func (p *planes[T]) block(w *hostWorker[T], number int64) {
	at, rows, cols := p.locate(number / p.outputBlocks)
	output, each, taps := number%p.outputBlocks*planeOutputs, p.weight.Shape[channelAxis], p.taps()
	perGroup := p.outputs()
	outputs, length := min(planeOutputs, p.out.Shape[channelAxis]-output), ops.RoundUp((rows-1)*p.pitch+cols, vec.TapBytes/vec.TypeOf[T]().Size())
	totals, end := w.totals.Zeros(outputs*length), ((output+outputs-1)/perGroup+1)*each
	for first := output / perGroup * each; first < end; first += planeChannels {
		gathered := p.gatherPlanes(w, first, min(planeChannels, end-first), at, rows)
		x := w.Read(w.converted.Take(gathered.Rows*gathered.Cols), gathered)
		for i := range outputs {
			own := (output + i) / perGroup * each
			if lo, hi := max(own, first), min(own+each, first+gathered.Rows); lo < hi {
				p.memory.Scope.Check()
				filter, last := p.filters[((output+i)*each+lo-own)*taps:], (hi-lo-1)*gathered.Cols+p.lastStart
				vec.AddTaps(totals[i*length:][:length], x[(lo-first)*gathered.Cols:], p.starts[:(hi-lo)*taps], last, filter)
			}
		}
	}
	for i := int64(0); i < outputs && p.bias.Present(); i++ {
		run := totals[i*length:][:length]
		vec.Affine(run, run, 0, 1, float64(p.biases[output+i]))
	}
	result := w.rounded(totals, p.out.Type, outputs, length)
	p.pixelsOf(&p.out, output, outputs, at, 1, cols).SetEach(result.Part(0, 0, outputs, cols), rows, p.out.Strides[heightAxis], p.pitch*result.Col)
}
