package conv

import (
	"iter"
	"sync"

	"gokern/gokern/internal/cpu"
	"gokern/gokern/internal/cpu/vec"
	"gokern/gokern/internal/ops"
)

// The largest block, and the terms of its sums that are gathered at once. A panel stays in the second-level cache.
const (
	panelOutputs = 258 // whole tiles
	panelPixels  = 192
	panelTerms   = 512
)

const (
	narrowRow = 32 // pixels, below which a row does not repay being gathered by itself
	fewPixels = 64 // do not repay reordering the filters
	dotPixels = 12 // are multiplied by dot products
)

// im2col computes any convolution as a matrix product: a group's filters times the im2col matrix of x, which it gathers a
// panel at a time. Pixels are numbered through the whole batch, and terms by tap and then by channel, unless byChannel.
type im2col[T vec.Float] struct {
	*hostJob[T]
	byPixel                bool // the product is transposed, since the result has its channels last and the sums are too short to hide transposing it
	byChannel              bool
	outputs, terms, pixels int64 // of one group's product
	height                 int64 // of a block
	down, across           int64 // the blocks in that product
	evenPixels, evenStep   int64 // so many of the result's pixels lie so many bytes apart
	points, pointStep      int64 // the same of x, if its pixels are the matrix's columns as they lie, or else zeros
}

func newIm2col[T vec.Float](h *hostJob[T]) *im2col[T] {
	all := h.out.Shape[channelAxis]
	p := &im2col[T]{hostJob: h, outputs: all / h.groups, terms: h.weight.Count() / all, pixels: h.out.Count() / all}
	p.down, p.across = ops.CeilDiv(p.outputs, panelOutputs), ops.CeilDiv(p.pixels, panelPixels)
	p.height = ops.CeilDiv(p.outputs, p.down)
	p.down = ops.CeilDiv(p.outputs, p.height)
	p.evenPixels, p.evenStep = evenPixels(&h.out)
	if count, step := evenPixels(&h.x); count >= narrowRow && h.taps() == 1 && h.stride == [2]int64{1, 1} && h.padding == [2]int64{} {
		p.points, p.pointStep = count, step
	}
	p.byPixel = h.out.Strides[channelAxis] == h.out.Type.Size() && p.terms <= 64 && p.outputs >= cpu.TileCols[T]()/2
	p.byChannel = p.pixels <= fewPixels && h.taps() > 1 && h.taps() <= panelTerms/8 && h.filtersLie(nil)
	return p
}

func (p *im2col[T]) run(workers *sync.Pool) error {
	const productsPerCopy = 16
	cost := (p.height + productsPerCopy) * min(p.pixels, panelPixels) * p.terms
	return cpu.Each(p.memory.Scope, workers, p.across*p.groups*p.down, grainProducts/cost, p.block)
}

func (p *im2col[T]) block(w *hostWorker[T], number int64) {
	first, group, top := number/p.down/p.groups*panelPixels, number/p.down%p.groups, number%p.down*p.height
	output, rows, cols := group*p.outputs+top, min(p.height, p.outputs-top), min(panelPixels, p.pixels-first)
	filters := matrixOf(p.filters[output*p.terms:], vec.TypeOf[T](), rows, p.terms)
	for i, at := int64(0), p.resultPixel(first); i < cols && p.narrow() && p.points == 0; i++ {
		w.windows[i] = p.windowOf(at)
		p.advance(&at)
	}
	leaf := int64(panelTerms)
	if p.byChannel {
		leaf -= leaf % p.taps()
	}
	if p.byPixel && cols > dotPixels {
		patches := p.panel(w, group, 0, p.terms, first, cols).Transposed()
		totals := w.Multiply(p.memory.Scope, cpu.ByStrips, patches, filters)
		for i := int64(0); i < cols && p.bias.Present(); i++ {
			vec.Add(totals[i*rows:][:rows], totals[i*rows:], p.biases[output:])
		}
		p.store(w.rounded(totals, p.out.Type, cols, rows).Transposed(), output, first)
		return
	}
	product := func(term int64) []T {
		part := filters.Part(0, term, rows, leaf)
		patches := p.panel(w, group, term, part.Cols, first, cols).Transposed()
		return w.Multiply(p.memory.Scope, cpu.ChooseForBlock(rows, patches), part, patches)
	}
	var totals []T
	if p.terms <= leaf {
		totals = product(0)
	} else {
		totals = w.panels.Sum(rows*cols, p.terms, leaf, func(sums []T, term, _ int64) { copy(sums, product(term)) })
	}
	for row := int64(0); row < rows && p.bias.Present(); row++ {
		run := totals[row*cols:][:cols]
		vec.Affine(run, run, 0, 1, float64(p.biases[output+row]))
	}
	p.store(w.rounded(totals, p.out.Type, rows, cols), output, first)
}

// store copies a matrix of outputs by pixels to the result.
func (p *im2col[T]) store(result cpu.Matrix, output, first int64) {
	for at, part := range p.byRuns(result, first, p.evenPixels) {
		to := p.pixelsOf(&p.out, output, part.Rows, at, 1, part.Cols)
		to.Col = p.evenStep
		to.Set(part)
	}
}

// panel returns part of a group's matrix of terms by pixels. It lasts until the next call.
func (p *im2col[T]) panel(w *hostWorker[T], group, term, terms, first, cols int64) cpu.Matrix {
	ofX := func(at pixel, count int64) cpu.Matrix {
		m := p.pixelsOf(&p.x, group*p.terms+term, terms, at, 1, count)
		m.Col = p.pointStep
		return m
	}
	if p.points > 0 && first%p.points+cols <= p.points {
		return ofX(p.resultPixel(first), cols)
	}
	panel := w.blank(p.x.Type, terms, cols)
	likeX := magnitude(p.x.Strides[channelAxis]) < magnitude(p.x.Strides[widthAxis]) && p.weight.Shape[channelAxis] >= vec.Square
	if likeX || cols <= dotPixels {
		panel.Row, panel.Col = p.x.Type.Size(), terms*p.x.Type.Size()
	}
	if p.points == 0 {
		p.fill(w, panel, group, term, first)
		return panel
	}
	for at, part := range p.byRuns(panel, first, p.points) {
		part.Set(ofX(at, part.Cols))
	}
	return panel
}

// narrow reports whether the result's rows are too short to gather one by one.
func (p *im2col[T]) narrow() bool { return p.out.Shape[widthAxis] < narrowRow }

// fill gathers a matrix of terms by pixels, which starts at the given term and pixel.
func (p *im2col[T]) fill(w *hostWorker[T], panel cpu.Matrix, group, term, first int64) {
	channels := p.weight.Shape[channelAxis]
	if p.byChannel {
		taps := p.taps()
		for tap := range taps {
			ofTap := panel.Part(tap, 0, panel.Rows, panel.Cols)
			ofTap.Row, ofTap.Rows = panel.Row*taps, panel.Rows/taps
			p.fillTap(w, ofTap, p.tapAt(tap), group*channels+term/taps, first)
		}
		return
	}
	for done := int64(0); done < panel.Rows; {
		tap, channel := (term+done)/channels, (term+done)%channels
		ofTap := panel.Part(done, 0, channels-channel, panel.Cols)
		p.fillTap(w, ofTap, p.tapAt(tap), group*channels+channel, first)
		done += ofTap.Rows
	}
}

// fillTap gathers one tap's matrix of channels by pixels.
func (p *im2col[T]) fillTap(w *hostWorker[T], to cpu.Matrix, tap window, channel, first int64) {
	if !p.narrow() {
		for at, part := range p.byRuns(to, first, p.out.Shape[widthAxis]) {
			from := p.windowOf(at)
			p.gather(part, channel, pixel{at.image, from.row + tap.row, from.col + tap.col}, 1, 0)
		}
		return
	}
	tap.offset += channel * p.x.Strides[channelAxis]
	to.SetColumns(pick(w.picks[:], w.windows[:to.Cols], tap, p.x.Shape[heightAxis], p.x.Shape[widthAxis]), p.memory.Address(p.x), p.x.Strides[channelAxis])
}

// pick lists the windows in which a tap is not padding. As a function of its own, it keeps its numbers in registers.
//
//go:noinline
func pick(picks []cpu.Pick, windows []window, tap window, height, width int64) []cpu.Pick {
	count := 0
	for col, own := range windows {
		if own.reaches(tap, height, width) {
			picks[count] = cpu.Pick{Col: int64(col), Offset: own.offset + tap.offset}
			count++
		}
	}
	return picks[:count]
}

// byRuns cuts a matrix, whose columns are the pixels from first on, at the multiples of a length.
func (p *im2col[T]) byRuns(m cpu.Matrix, first, length int64) iter.Seq2[pixel, cpu.Matrix] {
	return func(yield func(pixel, cpu.Matrix) bool) {
		for done, run := int64(0), length-first%length; done < m.Cols && yield(p.resultPixel(first+done), m.Part(0, done, m.Rows, run)); {
			done, run = done+run, length
		}
	}
}
