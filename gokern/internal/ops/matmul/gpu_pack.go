package matmul

import "gokern/gokern/internal/ops"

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
