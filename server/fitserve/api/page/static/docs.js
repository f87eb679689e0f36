// Swagger UI, on this server's description.

import { key } from "./server.js";

const description = await (await fetch(document.querySelector("[rel=service-desc]").href)).json();
// Behind a proxy, only the browser knows the server's address.
const servers = [{ url: new URL(".", location).href.replace(/\/$/, "") }];

const reference = SwaggerUIBundle({
  spec: { ...description, servers },
  dom_id: "#reference",
  tryItOutEnabled: true,
  defaultModelsExpandDepth: 0,
  // Colouring the thousands of lines of an embedding holds the page up.
  syntaxHighlight: false,
  validatorUrl: null,
  onComplete: () => key() && reference.preauthorizeApiKey("key", key()),
});
