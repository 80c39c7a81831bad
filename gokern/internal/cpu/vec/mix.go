package vec

// Mix is a weighted sum of three bytes in fixed point: (Σ weight·byte + Bias) >> Shift.
// The sum must fit 32 bits, and the result 8.
type Mix struct {
	Weights     [3]uint32
	Bias, Shift uint32
}

// Of returns the mix of one pixel.
func (m *Mix) Of(a, b, c uint8) uint8 {
	sum := m.Weights[0]*uint32(a) + m.Weights[1]*uint32(b) + m.Weights[2]*uint32(c)
	return uint8((sum + m.Bias) >> (m.Shift & 31))
}

// Packed sets dst[i] to the mix of the three bytes at pixels[i*step:]. step is 3 or 4, and pixels
// may end with the last byte that is used. dst must not overlap pixels.
func (m *Mix) Packed(dst, pixels []uint8, step int) {
	// A vector load runs up to four bytes past its pixels, so the last two are left to the loop.
	const spare = 2
	i := 0
	if simd.mix != nil && len(dst) > spare {
		i = simd.mix(address(dst), address(pixels[:(len(dst)-1)*step+3]), len(dst)-spare, step, m)
	}
	for ; i < len(dst); i++ {
		pixel := pixels[i*step:][:3]
		dst[i] = m.Of(pixel[0], pixel[1], pixel[2])
	}
}
