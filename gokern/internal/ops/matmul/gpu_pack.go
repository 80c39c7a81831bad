package matmul

import (
	"gokern/gokern/internal/driver"
	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/ops/elementwise"
)

// major is which axis of an operand is contiguous, if it is aligned for cp.async and TMA.
type major int

const (
	unaligned major = iota
	kMajor
	mnMajor
)

const swizzleBytes = 128 // a line of a SharedTile of kernels/common/panel.cuh

func majorOf(v ops.View) major {
	switch {
	case ops.TMAAligned(v):
		return kMajor
	case columns(v) > 1 && ops.TMAAligned(transpose(v)):
		return mnMajor
	}
	return unaligned
}

// pitch returns an aligned operand's leading dimension, in bytes.
func pitch(v ops.View) int64 {
	if majorOf(v) == mnMajor {
		return columnStride(v)
	}
	return rowStride(v)
}

// packedMajor returns an operand's major axis once it is packed, which keeps its inner axis.
func packedMajor(v ops.View) major {
	if found := majorOf(v); found != unaligned {
		return found
	}
	across, along := max(rowStride(v), -rowStride(v)), max(columnStride(v), -columnStride(v))
	if rows(v) > 1 && columns(v) > 1 && across != 0 && across < along {
		return mnMajor
	}
	return kMajor
}

// packed returns the job with each unaligned operand replaced by a copy in scratch.
func (j job) packed(b *ops.Builder) job {
	j.a, j.b = j.packedOperand(b, j.a), j.packedOperand(b, j.b)
	return j
}

func (j job) packedOperand(b *ops.Builder, v ops.View) ops.View {
	if packedMajor(v) == kMajor {
		return b.Aligned(j.name, v)
	}
	return transpose(b.Aligned(j.name, transpose(v)))
}

// aligned reports whether cp.async and TMA can read both operands where they lie.
func (j job) aligned() bool { return majorOf(j.a) != unaligned && majorOf(j.b) != unaligned }

// mustTranspose reports whether wgmma needs a transposed copy of an operand. Of TF32, it can transpose only one itself.
func (j job) mustTranspose() bool {
	return j.tf32 && packedMajor(j.a) == mnMajor && packedMajor(j.b) == mnMajor
}

// worthTransposing reports whether that copy is small beside the product, or mma would leave most of the GPU idle for long.
func (j job) worthTransposing(gpu *driver.Properties) bool {
	return max(j.m(), j.n()) > 512 || (j.k() >= 512 && j.out.Count() <= 64*64*gpu.SMs)
}

// withKMajorOperand returns the job with that copy, of the smaller operand.
func (j job) withKMajorOperand(b *ops.Builder) job {
	switch {
	case !j.mustTranspose():
	case j.m() < j.n():
		j.a = b.AlignedCopy(j.a, elementwise.Copy)
	default:
		j.b = b.AlignedCopy(j.b, elementwise.Copy)
	}
	return j
}
