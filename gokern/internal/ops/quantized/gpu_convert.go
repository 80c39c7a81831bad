package quantized

import (
	"fmt"

	"gokern/gokern/internal/ops"
)

// This file plans the kernels that pack and unpack a weight.

// zerosName is an enumerator of Zeros in kernels/quantized/weight.cuh.
type zerosName string

// config returns a QuantizedWeight's arguments.
func (f format) config() ops.Config {
	kinds := [...]zerosName{noZeros: "no_zeros", packedZeros: "packed_zeros", wideZeros: "wide_zeros"}
	return ops.Config{"Bits": f.bits, "Floating": f.floating, "ZeroPoints": kinds[f.zeros], "Scale": f.scales, "Value": f.dtype}
}

// params returns a QuantizedWeight.
func (w weight) params() *ops.Params {
	return new(ops.Params).Address("data", w.packed).Stride("slab_stride", w.packed, w.packed.Rank()-2).Int("code_bytes", w.codeBytes()).
		Int("n", w.n).Int("k", w.k).Int("groups", w.groups()).Int("common_zero", w.middle()*ops.Bit(w.signed)).Divisor("group", w.group)
}

// columnOrder returns a ColumnOrder.
func (w weight) columnOrder() *ops.Params {
	if !present(w.order) {
		return new(ops.Params).Int("order", 0).Int("step", 0).Bool("present", false)
	}
	return new(ops.Params).Address("order", w.order).Stride("step", w.order, 0).Bool("present", true)
}

// launchConversion launches a block for each slab and so many columns of a weight and its dense form.
func (w weight) launchConversion(b *ops.Builder, name, header, design string, dense ops.View, columns int64) {
	loops := ops.NewLoops(-1, ops.BatchOf(w.packed), ops.BatchOf(dense))
	tiles := ops.NewTileScheduler(dense.Shape, slabRows, columns, 1)
	b.Launch(ops.Kernel{
		Name: fmt.Sprintf("%s_%s_%s", name, w.name(), w.dtype.Short()), Header: header, Design: design,
		Config: w.config().With(ops.Config{"Dense": dense.Type, "BatchRank": loops.KernelRank()}),
	}, ops.Grid(tiles.Count(), 1, 256),
		new(ops.Params).Struct("w", w.params()).Matrix("dense", dense).Walk("batch", loops).TileScheduler("tiles", tiles).Struct("order", w.columnOrder()))
}

func (w weight) planDequantize(b *ops.Builder, out ops.View) {
	w.launchConversion(b, "dequantize", "quantized/dequantize.cuh", "Dequantize", out, stepColumns)
}

func (w weight) planQuantize(b *ops.Builder, from ops.View) error {
	w.launchConversion(b, "quantize_records", "quantized/quantize.cuh", "QuantizeRecords", from, w.group)
	w.launchConversion(b, "quantize_codes", "quantized/quantize.cuh", "QuantizeCodes", from, stepColumns)
	return nil
}
