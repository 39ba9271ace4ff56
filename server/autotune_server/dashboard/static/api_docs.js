// Shows the API's spec, with the example job for this server's workers first.
(async () => {
  document.documentElement.classList.toggle("dark-mode", matchMedia("(prefers-color-scheme: dark)").matches);
  const domNode = document.getElementById("swagger-ui");
  const spec = await (await fetch(new URL("../openapi.json", document.currentScript.src))).json();
  const job = spec.paths["/api/v1/jobs"].post.requestBody.content["application/json"];
  job.examples = { [domNode.dataset.device]: null, ...job.examples };
  spec.tags = [{ name: "jobs" }, { name: "results" }];
  spec.info.description = "Press **Authorize** and give your token. Then open a route, and send its example with **Try it out** and **Execute**.";
  // By default it would send the spec's address to a validator on the internet.
  SwaggerUIBundle({ spec, domNode, validatorUrl: null, deepLinking: true, defaultModelsExpandDepth: 0 });
})();
