"""The methods: their tableaus, their steps, and the rules by which those are chosen, on either engine."""
