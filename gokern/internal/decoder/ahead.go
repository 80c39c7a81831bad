package decoder

import (
	"iter"

	"gokern/gokern/internal/device"
	"gokern/gokern/internal/jit"
	"gokern/gokern/internal/ops"
)

// This file finds the kernels of steps that have yet to come.

// Kernels yields those that a GPU would need to generate with a model, many of them more than once.
func Kernels(gpu *device.GPU, modelText string) (iter.Seq[jit.Source], error) {
	m, err := readModel(modelText)
	return (&Engine{gpu: gpu, model: m}).kernels, err
}

// compileAhead uses an engine of its own, since this one is not to be shared with another thread.
func (e *Engine) compileAhead() {
	if e.gpu != nil && e.gpu.CompilesAhead() && len(e.knobs) == 0 {
		e.gpu.CompileAhead(e.text, (&Engine{gpu: e.gpu.Detached(), model: e.model}).kernels)
	}
}

// kindsOfBlock is how many of a model's first blocks are planned. Later ones repeat their pattern.
const kindsOfBlock = 6

// kernels goes through the classes of steps, from the fewest rows on. A step that cannot be planned fails if it is ever run.
func (e *Engine) kernels(yield func(jit.Source) bool) {
	few := *e.model
	few.Blocks, e.model = few.Blocks[:min(len(few.Blocks), kindsOfBlock)], &few
	batch, chunk := e.limits(order{Mode: generate})
	each := func(s setup, rows, sequences, length int64) bool {
		for _, c := range e.imagine(s, rows, sequences, length).Calls {
			for source := range c.Sources() {
				if !yield(source) {
					return false
				}
			}
		}
		return true
	}
	plain, penalized := setup{mode: generate, scoreRows: 1}, setup{mode: generate, scoreRows: 1, penalized: true}
	for rows := int64(1); rows <= chunk; rows = padded(rows + 1) {
		for sequences := int64(1); sequences <= min(rows, batch); sequences = padded(sequences + 1) {
			if sequences != rows && sequences != ops.PowerOfTwo(sequences) {
				continue
			}
			for _, length := range []int64{pageSize, 1 << 10, 1 << 12, 1 << 14} {
				if !each(plain, rows, sequences, length) {
					return
				}
			}
		}
		if rows <= batch && !each(penalized, rows, rows, 1) {
			return
		}
	}
}
