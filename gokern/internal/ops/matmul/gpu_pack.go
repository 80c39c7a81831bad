package matmul

import (
	"gokern/gokern/internal/driver"
	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/ops/elementwise"
)

// lie is how an operand lies in memory, as the tensor cores' loads see it.
type lie int

const (
	unaligned lie = iota
	deep          // in aligned lines along k
	wide          // in aligned lines across its rows
)

const panelLine = 128 // bytes, as in kernels/common/panel.cuh

func lieOf(v ops.View) lie {
	switch {
	case ops.InLines(v):
		return deep
	case columns(v) > 1 && ops.InLines(transpose(v)):
		return wide
	}
	return unaligned
}

// pitch returns the bytes between an aligned operand's lines.
func pitch(v ops.View) int64 {
	if lieOf(v) == wide {
		return columnStride(v)
	}
	return rowStride(v)
}

// packedLie returns how an operand will lie once it is packed, which keeps its inner axis.
func packedLie(v ops.View) lie {
	if found := lieOf(v); found != unaligned {
		return found
	}
	across, along := max(rowStride(v), -rowStride(v)), max(columnStride(v), -columnStride(v))
	if rows(v) > 1 && columns(v) > 1 && across != 0 && across < along {
		return wide
	}
	return deep
}

// packed returns the job with each unaligned operand replaced by a copy in scratch.
func (j job) packed(b *ops.Builder) job {
	for _, v := range []*ops.View{&j.a, &j.b} {
		if packedLie(*v) == deep {
			*v = b.InLines(j.name, *v)
		} else {
			*v = transpose(b.InLines(j.name, transpose(*v)))
		}
	}
	return j
}

// mustTurn reports whether wgmma needs a transposed copy of an operand. Of TF32, it can transpose only one itself.
func (j job) mustTurn() bool { return j.tf32 && packedLie(j.a) == wide && packedLie(j.b) == wide }

// worthTurning reports whether that copy is small beside the product, or mma would leave most of the GPU idle for long.
func (j job) worthTurning(gpu *driver.Properties) bool {
	return max(j.m(), j.n()) > 512 || (j.k() >= 512 && j.out.Count() <= 64*64*gpu.SMs)
}

// turned returns the job with that copy, of the smaller operand.
func (j job) turned(b *ops.Builder) job {
	switch {
	case !j.mustTurn():
	case j.m() < j.n():
		j.a = b.CopiedToLines(j.a, elementwise.Copy)
	default:
		j.b = b.CopiedToLines(j.b, elementwise.Copy)
	}
	return j
}
