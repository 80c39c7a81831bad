package matmul

import (
	"gokern/gokern/internal/cpu"
	"gokern/gokern/internal/cpu/vec"
)

// epilogueElements go through the epilogue at once, in the first-level cache.
const epilogueElements = 2048

// blockShapes gives each method's largest block, the shortest side worth a core, and the blocks wanted for each core.
// With the microkernel, a step of b stays in the second-level cache. An axpy streams best when it is long.
var blockShapes = [...]struct{ rows, cols, least, perCore int64 }{
	cpu.ByMicrokernel: {768, 384, 48, 2},
	cpu.ByDot:         {cpu.SkinnyRows, 256, 32, 2},
	cpu.ByAxpy:        {cpu.SkinnyRows, 4096, 256, 1},
	cpu.ByStrips:      {cpu.SkinnyRows, 256, 256, 1},
}

// worker is one goroutine's memory.
type worker[T vec.Float] struct {
	cpu.Multiplier[T]
	spare  cpu.Buffer[T]
	splits cpu.Tree[T]

	smallA, smallB cpu.Buffer[T]
	smallSums      [2]cpu.Buffer[T]
}

// finish applies the epilogue to a block's accumulators, and rounds them to the result.
func (w *worker[T]) finish(b *outputBlock, activation string, acc []T) {
	cols := b.out.Cols
	height := max(epilogueElements/cols, 1)
	for row := int64(0); row < b.out.Rows; row += height {
		out := b.out.Part(row, 0, height, cols)
		run, buffer := acc[row*cols:][:out.Rows*cols], w.spare.Take(out.Rows*cols)
		if b.bias.Cols > 0 {
			vec.Add(run, run, w.Read(buffer, b.bias.Part(row, 0, height, cols)))
		}
		Activate(activation, run, buffer)
		if b.residual.Cols > 0 {
			vec.Add(run, run, w.Read(buffer, b.residual.Part(row, 0, height, cols)))
		}
		w.Store(out, run)
	}
}
