package conv

import (
	"sync"
	"unsafe"

	"gokern/gokern/internal/cpu"
	"gokern/gokern/internal/cpu/vec"
	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/tensor"
)

// The CPU cuts the result into blocks by its shape alone, and one goroutine computes a block from start to finish.
// So no bit depends on the number of cores.

// grainProducts take about as long as waking a thread.
const grainProducts = 1 << 20

// Idle workers, by the type that they compute in.
var workers32, workers64 sync.Pool

func (j job) onCPU(m ops.Memory) error {
	if j.out.Type == tensor.Float64 {
		return runOnHost[float64](j, m, &workers64)
	}
	return runOnHost[float32](j, m, &workers32)
}

// hostJob is a job on its way through the CPU, computed in T.
type hostJob[T vec.Float] struct {
	job
	memory  ops.Memory
	filters []T // in the order of axes that the method wants
	biases  []T // zeros if there are none
}

func runOnHost[T vec.Float](j job, m ops.Memory, workers *sync.Pool) error {
	h := &hostJob[T]{job: j, memory: m, biases: cpu.Make[T](m.Scope, j.out.Shape[channelAxis])}
	matrices := newIm2col(h)
	order, run := channelsLast, matrices.run
	if channels, fits := newChannels(h); fits {
		order, run = []int{channelAxis, heightAxis, widthAxis, batchAxis}, channels.run
	} else if planes, fits := newPlanes(h); fits {
		order, run = nil, planes.run
	} else if matrices.byChannel {
		order = nil
	}
	err := h.layFilters(order)
	if err == nil && j.bias.Type != tensor.Invalid {
		err = convertTo(h.biases, m.Array(j.bias), 0)
	}
	if err != nil {
		return err
	}
	return run(workers)
}

// layFilters gives the filters that order of axes, in the weight's own memory if they lie so.
func (h *hostJob[T]) layFilters(order []int) error {
	weight := h.memory.Array(h.weight)
	if h.filtersLie(order) {
		h.filters = vec.View[T](weight.Data, int(weight.Count()))
		return nil
	}
	h.filters = cpu.Make[T](h.memory.Scope, weight.Count())
	return convertTo(h.filters, weight, order...)
}

func (h *hostJob[T]) filtersLie(order []int) bool {
	return h.weight.Type == vec.TypeOf[T]() && h.weight.SameElements(tensor.Dense(h.weight.Type, h.weight.Shape, order))
}

// convertTo lays an array's elements in a run, with its axes in the given order.
func convertTo[T vec.Float](run []T, a cpu.Array, order ...int) error {
	return cpu.Convert(cpu.Array{Data: unsafe.Pointer(&run[0]), Layout: tensor.Dense(vec.TypeOf[T](), a.Shape, order)}, a)
}

// pixel is a place in a batch of images.
type pixel struct{ image, row, col int64 }

// resultPixel returns the one with that number in the batch.
func (h *hostJob[T]) resultPixel(number int64) pixel {
	height, width := h.out.Shape[heightAxis], h.out.Shape[widthAxis]
	return pixel{number / width / height, number / width % height, number % width}
}

// advance steps to the result's next pixel.
func (h *hostJob[T]) advance(at *pixel) {
	if at.col++; at.col == h.out.Shape[widthAxis] {
		if at.row, at.col = at.row+1, 0; at.row == h.out.Shape[heightAxis] {
			at.image, at.row = at.image+1, 0
		}
	}
}

// window is where a result's first tap lies: a pixel of x or of the padding, and its distance in bytes from x's first.
type window struct{ row, col, offset int64 }

func (h *hostJob[T]) windowOf(at pixel) window {
	row, col, s := at.row*h.stride[0]-h.padding[0], at.col*h.stride[1]-h.padding[1], h.x.Strides
	return window{row, col, at.image*s[batchAxis] + row*s[heightAxis] + col*s[widthAxis]}
}

// tapAt returns how far a tap lies from the first.
func (h *hostJob[T]) tapAt(number int64) window {
	width := h.weight.Shape[widthAxis]
	row, col := number/width*h.dilation[0], number%width*h.dilation[1]
	return window{row, col, row*h.x.Strides[heightAxis] + col*h.x.Strides[widthAxis]}
}

// reaches reports whether a tap of the window is inside an image of that size.
func (w window) reaches(tap window, height, width int64) bool {
	return uint64(w.row+tap.row) < uint64(height) && uint64(w.col+tap.col) < uint64(width)
}

// pixelsOf returns count pixels of a row, step apart, as a matrix of channels by pixels.
func (h *hostJob[T]) pixelsOf(v *ops.View, channel, channels int64, at pixel, step, count int64) cpu.Matrix {
	s := v.Strides
	offset := at.image*s[batchAxis] + channel*s[channelAxis] + at.row*s[heightAxis] + at.col*s[widthAxis]
	span := cpu.Span{Data: unsafe.Add(h.memory.Address(*v), offset), Row: s[channelAxis], Col: step * s[widthAxis]}
	return cpu.Matrix{Span: span, Type: v.Type, Rows: channels, Cols: count}
}

// within returns the range of those among count places, a step apart from first on, that lie in [0, size).
func within(first, step, count, size int64) (lo, hi int64) {
	return ops.CeilDiv(max(-first, 0), step), min(ops.CeilDiv(max(size-first, 0), step), count)
}

// gather copies rows of pixels of x, a stride apart, to matrices of channels by pixels that are pitch columns apart. It
// skips those in the padding.
func (h *hostJob[T]) gather(to cpu.Matrix, channel int64, at pixel, rows, pitch int64) {
	top, bottom := within(at.row, h.stride[0], rows, h.x.Shape[heightAxis])
	left, right := within(at.col, h.stride[1], to.Cols, h.x.Shape[widthAxis])
	if top < bottom && left < right {
		at.row, at.col = at.row+top*h.stride[0], at.col+left*h.stride[1]
		to.Data, to.Cols = to.At(0, top*pitch+left), right-left
		to.SetEach(h.pixelsOf(&h.x, channel, to.Rows, at, h.stride[1], to.Cols), bottom-top, pitch*to.Col, h.stride[0]*h.x.Strides[heightAxis])
	}
}

// hostWorker is one goroutine's memory.
type hostWorker[T vec.Float] struct {
	cpu.Multiplier[T]
	stored, converted, totals, ones cpu.Buffer[T]
	panels                          cpu.Tree[T]
	windows                         [panelPixels]window
	runs                            [vec.MostWeighted]*T
	picks                           [panelPixels]cpu.Pick
}

// blank returns a row-major matrix of zeros, of a type no wider than T. It lasts until the next call.
func (w *hostWorker[T]) blank(t tensor.DType, rows, cols int64) cpu.Matrix {
	return matrixOf(w.stored.Zeros(rows*cols), t, rows, cols)
}

// rounded returns row-major sums as a matrix of type t, which may take the place of the one from blank.
func (w *hostWorker[T]) rounded(sums []T, t tensor.DType, rows, cols int64) cpu.Matrix {
	if t == vec.TypeOf[T]() {
		return matrixOf(sums, t, rows, cols)
	}
	m := matrixOf(w.stored.Take(rows*cols), t, rows, cols)
	w.Store(m, sums)
	return m
}

func matrixOf[T vec.Float](buffer []T, t tensor.DType, rows, cols int64) cpu.Matrix {
	span := cpu.Span{Data: unsafe.Pointer(&buffer[0]), Row: cols * t.Size(), Col: t.Size()}
	return cpu.Matrix{Span: span, Type: t, Rows: rows, Cols: cols}
}
