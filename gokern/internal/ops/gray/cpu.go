package gray

import (
	"unsafe"

	"gokern/gokern/internal/cpu"
	"gokern/gokern/internal/cpu/vec"
	"gokern/gokern/internal/tensor"
)

// formula says how the channels of a uint8 image are weighed. Float images use only the weights.
type formula int

const (
	percent formula = iota // (21R + 72G + 7B) / 100, truncated
	bt601                  // (19595R + 38470G + 7471B + 0x8000) >> 16, as Pillow's mode L
	custom                 // (w0·R + w1·G) + w2·B in float64, unfused, rounded and saturated
)

// hundredth is 2¹⁹/100 rounded up: x*hundredth >> 19 is x/100 for every x up to 100·255.
const hundredth = 5243

var (
	cpuMixes = [...]vec.Mix{
		percent: {Weights: [3]uint32{21 * hundredth, 72 * hundredth, 7 * hundredth}, Shift: 19},
		bt601:   {Weights: [3]uint32{19595, 38470, 7471}, Bias: 0x8000, Shift: 16},
	}
	cpuWeigh = cpu.Kernels{Float32: weighFused[float32], Float64: weighFused[float64]}
)

// grayCPU sets out to the weighted sum of the first three channels on image's last axis. A float
// image gives fma(w2, B, fma(w1, G, w0·R)) in its compute type. out must not overlap image.
func grayCPU(out, image cpu.Array, f formula, weights [3]float64) error {
	channels := image.Rank() - 1
	if image.Type == tensor.Uint8 && f != custom {
		return cpu.EachTile(out, []cpu.Array{image.Select(channels, 0)}, func(tile cpu.Tile) {
			mixTile(&cpuMixes[f], &tile, image.Strides[channels])
		})
	}
	in := make([]cpu.Array, 0, 2*len(weights))
	for c := range weights {
		in = append(in, cpu.Scalar(&weights[c]), image.Select(channels, int64(c)))
	}
	if image.Type == tensor.Uint8 {
		return cpu.Map(out, in, weighUnfused)
	}
	return cpuWeigh.Map(out, in)
}

// mixTile takes a tile whose input is the red channel, with green and blue at steps of channel bytes.
func mixTile(mix *vec.Mix, tile *cpu.Tile, channel int64) {
	out, red := tile.Spans[0], tile.Spans[1]
	packed := out.Col == 1 && channel == 1 && (red.Col == 3 || red.Col == 4)
	for row := range tile.Rows {
		if packed {
			n, step := int(tile.Cols), int(red.Col)
			mix.Packed(vec.View[uint8](out.At(row, 0), n), vec.View[uint8](red.At(row, 0), (n-1)*step+3), step)
			continue
		}
		for col := range tile.Cols {
			r := red.At(row, col)
			g, b := unsafe.Add(r, channel), unsafe.Add(r, 2*channel)
			*(*uint8)(out.At(row, col)) = mix.Of(*(*uint8)(r), *(*uint8)(g), *(*uint8)(b))
		}
	}
}

// weighFused takes each weight followed by its channel.
func weighFused[T vec.Float](dst []T, in cpu.Runs[T]) {
	vec.Mul(dst, in[0], in[1])
	vec.FMA(dst, in[2], in[3], dst)
	vec.FMA(dst, in[4], in[5], dst)
}

// weighUnfused is [weighFused] with every product rounded.
func weighUnfused(dst []float64, in cpu.Runs[float64]) {
	vec.Mul(dst, in[0], in[1])
	vec.MulAdd(dst, in[2], in[3], dst)
	vec.MulAdd(dst, in[4], in[5], dst)
}
